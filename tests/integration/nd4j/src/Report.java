import java.io.File;
import java.util.*;
import org.nd4j.linalg.api.buffer.DataBuffer;
import org.nd4j.linalg.api.buffer.DataType;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.dataset.MultiDataSet;
import org.nd4j.shade.jackson.databind.ObjectMapper;

/** Loads each .bin file in a folder, and writes what ND4J then holds next to it, as JSON. */
public class Report {
    public static void main(String[] arguments) throws Exception {
        for (File file : new File(arguments[0]).listFiles((folder, name) -> name.endsWith(".bin"))) {
            MultiDataSet set = new MultiDataSet();
            set.load(file);
            write(set, new File(file + ".json"));
        }
    }

    static void write(MultiDataSet set, File file) throws Exception {
        new ObjectMapper().writeValue(file, describe(set));
    }

    static Map<String, Object> describe(MultiDataSet set) {
        Map<String, Object> report = new HashMap<>();
        report.put("features", describe(set.getFeatures()));
        report.put("labels", describe(set.getLabels()));
        report.put("features_masks", describe(set.getFeaturesMaskArrays()));
        report.put("labels_masks", describe(set.getLabelsMaskArrays()));
        List<?> metadata = set.getExampleMetaData();
        report.put("metadata", metadata);
        if (metadata != null) {
            report.put("classes", metadata.stream().map(Report::className).toList());
        }
        return report;
    }

    static String className(Object item) {
        return item == null ? null : item.getClass().getSimpleName();
    }

    static List<Object> describe(INDArray[] arrays) {
        return arrays == null ? List.of() : Arrays.stream(arrays).map(Report::describe).toList();
    }

    static Object describe(INDArray array) {
        if (array == null) {
            return null;
        }
        Object values = List.of();
        if (array.length() > 0) {
            DataBuffer flat = array.castTo(array.isR() ? DataType.DOUBLE : DataType.LONG).dup('c').data();
            values = array.isR() ? flat.asDouble() : flat.asLong();
        }
        return Map.of("type", array.dataType().name(), "shape", array.shape(), "values", values);
    }
}
