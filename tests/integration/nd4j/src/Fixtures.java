import java.io.File;
import java.io.Serializable;
import java.math.BigInteger;
import java.net.URI;
import java.time.LocalDate;
import java.util.*;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.TimeUnit;
import org.datavec.api.records.metadata.*;
import org.datavec.api.records.reader.impl.csv.CSVRecordReader;
import org.nd4j.linalg.api.buffer.DataType;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.dataset.DataSet;
import org.nd4j.linalg.dataset.MultiDataSet;
import org.nd4j.linalg.factory.Nd4j;
import org.nd4j.linalg.indexing.NDArrayIndex;

/** Has ND4J write one small file of each kind into a folder. tests/test_nd4j.py says what they hold. */
public class Fixtures {
    static File folder;

    static class Base implements Serializable {
        private static final long serialVersionUID = 1;
        private final int id = 1;
    }

    static class Custom extends Base {
        private static final long serialVersionUID = 1;
        private final int id = 2;
        private final String note = "own";
    }

    /** 0, 1, 2, ... in C order. */
    static INDArray counting(long... shape) {
        long count = Arrays.stream(shape).reduce(1, Math::multiplyExact);
        return Nd4j.arange(count).castTo(DataType.FLOAT).reshape(shape).dup('c');
    }

    static INDArray[] of(INDArray... arrays) {
        return arrays;
    }

    static File file(String name) {
        return new File(folder, name + ".bin");
    }

    static void saveMetadata(String name, List<? extends Serializable> items) throws Exception {
        MultiDataSet set = new MultiDataSet(of(counting(items.size(), 1)), null);
        set.setExampleMetaData(items);
        set.save(file(name));
    }

    public static void main(String[] arguments) throws Exception {
        folder = new File(arguments[0]);
        arrays();
        sets();
        metadata();
    }

    static void arrays() throws Exception {
        List<INDArray> types = new ArrayList<>();
        for (String name : "HALF BFLOAT16 FLOAT DOUBLE".split(" ")) {
            types.add(Nd4j.createFromArray(-1.5, 0, 96).castTo(DataType.valueOf(name)));
        }
        for (String name : "BYTE SHORT INT LONG UBYTE UINT16 UINT32 UINT64 BOOL".split(" ")) {
            types.add(Nd4j.createFromArray(-2L, 0L, 100L).castTo(DataType.valueOf(name)));
        }
        new MultiDataSet(types.toArray(of()), null).save(file("multi-types"));

        INDArray cube = counting(2, 3, 4);
        INDArray[] layouts = of(
            cube.dup('f'),
            cube.permute(0, 2, 1),
            counting(3, 2).transpose(),
            cube.get(NDArrayIndex.all(), NDArrayIndex.point(1), NDArrayIndex.interval(0, 2, 4)),
            counting(4, 3).get(NDArrayIndex.interval(1, 3), NDArrayIndex.all()),
            counting(2, 1, 3, 1, 2).dup('f'));
        new MultiDataSet(layouts, null).save(file("multi-layouts"));

        Nd4j.saveBinary(Nd4j.scalar(2.5), file("array-scalar"));
        Nd4j.saveBinary(Nd4j.create(DataType.INT, 0, 3), file("array-no-rows"));
        INDArray[] empties = of(Nd4j.empty(DataType.DOUBLE), Nd4j.create(DataType.FLOAT, 0, 2));
        new MultiDataSet(empties, null).save(file("multi-empty-arrays"));
    }

    static void sets() throws Exception {
        INDArray steps = Nd4j.createFromArray(new float[][] {{1, 1, 1, 1}, {1, 1, 0, 0}});
        INDArray weights = Nd4j.createFromArray(new float[][] {{0.5f}, {0}});
        new MultiDataSet(
                of(counting(2, 5), counting(2, 3, 4)), of(counting(2, 2), counting(2, 1)),
                of(null, steps), of(weights, null))
            .save(file("multi-masks"));
        new MultiDataSet(of(counting(2, 4, 3)), null, of(steps), null).save(file("multi-time-first"));
        new MultiDataSet(counting(3, 2), counting(2, 2)).save(file("multi-unequal"));

        DataSet full = new DataSet(counting(2, 3, 4), counting(2, 2), steps, weights);
        full.setExampleMetaData(Arrays.asList("a", "b"));
        full.setLabelNames(Arrays.asList("cat", "dog"));
        full.save(file("dataset-full"));
        INDArray shared = counting(2, 3);
        new DataSet(shared, shared).save(file("dataset-labels-are-features"));
    }

    static void metadata() throws Exception {
        Map<String, Integer> pairs = new TreeMap<>(Map.of("a", 1, "b", 2));
        List<Integer> items = Arrays.asList(1, 2);
        Object[] jdk = {
            null, true, (byte) -1, (short) 2, 3, 1L << 40, 0.5f, 0.1, 'c', "é\0한😀",
            new byte[] {0, -1}, new int[][] {{1}, {2, 3}}, TimeUnit.DAYS, String.class,
            URI.create("file:/data/a.csv"), new File("a.csv"), new UUID(1, -1), new Date(1500),
            BigInteger.valueOf(-5), Map.of(7, "seven"), new Custom(), LocalDate.of(2020, 1, 2),
        };
        saveMetadata("metadata-jdk", serializable(jdk));
        saveMetadata("metadata-lists", serializable(
            items, new ArrayList<>(items), new LinkedList<>(items), new Vector<>(items),
            new ArrayDeque<>(items), new CopyOnWriteArrayList<>(items), List.of(1, 2),
            items.stream().toList(), new HashSet<>(items), new LinkedHashSet<>(items),
            new TreeSet<>(items), Collections.unmodifiableList(items),
            Collections.synchronizedList(items), Collections.singletonList(1),
            Collections.singleton(1), Set.of(1), Collections.emptyList(), Collections.emptySet()));
        saveMetadata("metadata-maps", serializable(
            pairs, new HashMap<>(pairs), new LinkedHashMap<>(pairs), new Hashtable<>(pairs),
            new ConcurrentHashMap<>(pairs), Collections.unmodifiableMap(pairs),
            Collections.synchronizedMap(pairs), Map.of("a", 1), Collections.singletonMap("a", 1),
            Collections.emptyMap()));

        URI uri = URI.create("file:/data/a.csv");
        Class<?> reader = CSVRecordReader.class;
        RecordMetaData line = new RecordMetaDataLine(7, uri, reader);
        saveMetadata("metadata-datavec", new ArrayList<>(List.of(
            line,
            new RecordMetaDataIndex(8, null, null),
            new RecordMetaDataURI(uri, reader),
            new RecordMetaDataImageURI(uri, reader, 3, 4, 5),
            new RecordMetaDataLineInterval(1, 2, uri, reader),
            new RecordMetaDataInterval(3, 4, uri, reader),
            new RecordMetaDataComposable(line, line),
            new RecordMetaDataComposableMap(new HashMap<>(Map.of("csv", line))))));

        List<Serializable> cycle = new ArrayList<>();
        cycle.add((Serializable) cycle);
        saveMetadata("metadata-cycle", cycle);
        Serializable doubled = "leaf";
        for (int level = 0; level < 50; level++) {
            doubled = new Serializable[] {doubled, doubled};
        }
        saveMetadata("metadata-doubling", List.of(doubled, 0));
    }

    static List<Serializable> serializable(Object... items) {
        return new ArrayList<>(Arrays.stream(items).map(Serializable.class::cast).toList());
    }
}
