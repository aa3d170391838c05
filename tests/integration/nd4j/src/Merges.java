import java.io.File;
import java.util.*;
import org.nd4j.linalg.api.buffer.DataType;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.dataset.MultiDataSet;
import org.nd4j.linalg.factory.Nd4j;

/** Fills numbered folders with random sets, each saved and reported, and the report of their merge. */
public class Merges {
    static final Random RANDOM = new Random(0);

    /** What the parts of one field agree on. A mask has size 1 on each axis that is not in maskAxes. */
    record Field(long[] shape, DataType type, boolean[] maskAxes, boolean perStep, boolean masked) {
        static Field random() {
            long[] shape = RANDOM.longs(RANDOM.nextInt(2, 5), 1, 5).toArray();
            boolean[] maskAxes = new boolean[shape.length];
            for (int axis = 0; axis < shape.length; axis++) {
                maskAxes[axis] = axis == 0 || shape.length < 4 || RANDOM.nextBoolean();
            }
            DataType type = RANDOM.nextBoolean() ? DataType.FLOAT : DataType.DOUBLE;
            boolean perStep = shape.length == 3 && RANDOM.nextBoolean();
            return new Field(shape, type, maskAxes, perStep, RANDOM.nextInt(4) > 0);
        }

        INDArray values(long rows) {
            long[] own = shape.clone();
            own[0] = rows;
            if (own.length == 3) {
                own[2] = RANDOM.nextInt(1, 5);
            }
            return filled(own, 1000);
        }

        INDArray mask(INDArray values) {
            if (!masked || RANDOM.nextInt(3) == 0) {
                return null;
            }
            long[] own = values.shape().clone();
            for (int axis = 0; axis < own.length; axis++) {
                own[axis] = maskAxes[axis] ? own[axis] : 1;
            }
            return filled(perStep ? new long[] {own[0], own[2]} : own, 3);
        }

        /** Random halves from 0 up, in either order. */
        INDArray filled(long[] own, int choices) {
            long count = Arrays.stream(own).reduce(1, Math::multiplyExact);
            double[] halves = RANDOM.ints(count, 0, choices).mapToDouble(n -> n / 2.0).toArray();
            char order = RANDOM.nextBoolean() ? 'c' : 'f';
            return Nd4j.createFromArray(halves).castTo(type).reshape(own).dup(order);
        }
    }

    public static void main(String[] arguments) throws Exception {
        for (int number = 0; number < Integer.parseInt(arguments[1]); number++) {
            File folder = new File(arguments[0], Integer.toString(number));
            folder.mkdirs();
            Field[] features = fields(), labels = fields();
            List<MultiDataSet> parts = new ArrayList<>();
            for (int left = RANDOM.nextInt(2, 5); left > 0; left--) {
                int rows = RANDOM.nextInt(1, 4);
                INDArray[] x = values(features, rows), y = values(labels, rows);
                MultiDataSet part = new MultiDataSet(x, y, masks(features, x), masks(labels, y));
                part.save(new File(folder, parts.size() + ".bin"));
                Report.write(part, new File(folder, parts.size() + ".bin.json"));
                parts.add(part);
            }
            Report.write(MultiDataSet.merge(parts), new File(folder, "merged.json"));
        }
    }

    static Field[] fields() {
        Field[] fields = new Field[RANDOM.nextInt(1, 3)];
        Arrays.setAll(fields, i -> Field.random());
        return fields;
    }

    static INDArray[] values(Field[] fields, int rows) {
        return Arrays.stream(fields).map(field -> field.values(rows)).toArray(INDArray[]::new);
    }

    static INDArray[] masks(Field[] fields, INDArray[] values) {
        INDArray[] masks = new INDArray[fields.length];
        Arrays.setAll(masks, i -> fields[i].mask(values[i]));
        return Arrays.stream(masks).anyMatch(Objects::nonNull) ? masks : null;
    }
}
