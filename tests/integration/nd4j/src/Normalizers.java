import java.io.File;
import org.nd4j.linalg.dataset.MultiDataSet;
import org.nd4j.linalg.dataset.api.preprocessor.*;

/** Fits each normalizer on train.bin, and reports what it makes of test.bin. */
public class Normalizers {
    public static void main(String[] arguments) throws Exception {
        File folder = new File(arguments[0]);
        apply(new MultiNormalizerStandardize(), folder, "standard.json");
        apply(new MultiNormalizerMinMaxScaler(), folder, "minmax.json");
    }

    static void apply(AbstractMultiDataSetNormalizer<?> normalizer, File folder, String report) throws Exception {
        MultiDataSet train = new MultiDataSet(), test = new MultiDataSet();
        train.load(new File(folder, "train.bin"));
        test.load(new File(folder, "test.bin"));
        normalizer.fitLabel(true);
        normalizer.fit(train);
        normalizer.preProcess(test);
        Report.write(test, new File(folder, report));
    }
}
