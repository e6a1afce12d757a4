import pytest
import tensorflow as tf
from harness import kernel_arguments, kernel_product

from tf_xopt.cli.main import main


class Model(tf.Module):
    def __init__(self, vocabulary, wrap=tf.function, columns=2):
        _, self.y, v = kernel_arguments()
        self.v, self.asset = tf.Variable(v[:, :columns]), tf.saved_model.Asset(str(vocabulary))
        self.product = wrap(lambda x: kernel_product(x, self.y, self.v), [tf.TensorSpec([None, 3], name="x")])

    @tf.function(input_signature=[tf.TensorSpec([203, 3])])
    def described(self, x):
        return {
            "text": tf.io.read_file(self.asset),
            "total": tf.reduce_sum(kernel_product(x, self.y, self.v)),
        }


@pytest.fixture
def save(tmp_path):
    def save(**arguments):
        (tmp_path / "words.txt").write_text("words")
        model, path = Model(tmp_path / "words.txt", **arguments), tmp_path / "my modèl"
        tf.saved_model.save(
            model, str(path), {"serving_default": model.product, "described": model.described}
        )
        return path

    return save


@pytest.fixture
def xopt(capsys):
    """Runs the command, and gives its output or its error. Only a refusal has several lines."""

    def run(*words, fails=False):
        status, printed = main(list(map(str, words))), capsys.readouterr()
        assert status == fails, printed.err
        if fails and not any(str(word).startswith("--memory_limit") for word in words):
            assert len(printed.err.splitlines()) == 1
        return printed.err if fails else printed.out

    return run
