import java.io.File;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.dataset.MultiDataSet;
import org.nd4j.linalg.factory.Nd4j;

/** Writes the set of multi-masks.bin to a file, in calls that releases from 0.7.2 on all have. */
public class OldFixtures {
    static INDArray counting(int... shape) {
        float[] values = new float[java.util.Arrays.stream(shape).reduce(1, (a, b) -> a * b)];
        for (int i = 0; i < values.length; i++) {
            values[i] = i;
        }
        return Nd4j.create(values, shape);
    }

    public static void main(String[] arguments) throws Exception {
        INDArray steps = Nd4j.create(new float[][] {{1, 1, 1, 1}, {1, 1, 0, 0}});
        INDArray weights = Nd4j.create(new float[][] {{0.5f}, {0}});
        new MultiDataSet(
                new INDArray[] {counting(2, 5), counting(2, 3, 4)},
                new INDArray[] {counting(2, 2), counting(2, 1)},
                new INDArray[] {null, steps},
                new INDArray[] {weights, null})
            .save(new File(arguments[0]));
    }
}
