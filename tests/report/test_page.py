"""The HTML page, in Chromium. Debian has it as the packages chromium and chromium-driver."""

import shutil

import pytest
import tensorflow as tf
from harness import kernel_product, with_gradients
from selenium import webdriver
from selenium.webdriver.common.by import By

import tf_xopt

MARKUP = "\"'></title></svg><img src=x onerror=document.title=1><script>document.title=1</script>&amp;"
OFFLINE = "--disable-background-networking", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"
DRIVER = shutil.which("chromedriver")

pytestmark = pytest.mark.skipif(not DRIVER, reason="needs chromedriver")


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    for flag in ("--headless", "--no-sandbox", *OFFLINE):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    def show(report):
        (tmp_path / "report.html").write_text(report.to_html(), encoding="utf-8")
        browser.get((tmp_path / "report.html").as_uri())
        assert not browser.find_elements(By.CSS_SELECTOR, "script, img, link, iframe, [src], [href]")
        assert browser.find_element(By.TAG_NAME, "h1").text == str(report).split("\n")[0]
        page = "document.documentElement"
        for width in (500, 1200):
            browser.set_window_size(width, 900)
            assert browser.execute_script(f"return {page}.scrollWidth <= {page}.clientWidth")
        return browser.find_element(By.TAG_NAME, "body").text

    return show


def test_a_network_of_thousands_of_ops(browser, show):
    def loss(x, w):
        for block in range(300):
            with tf.name_scope(f"block_{block}"):
                x = tf.tanh(tf.matmul(x, w, name="dense") + x)
        return tf.reduce_sum(x)

    function = tf_xopt.function(with_gradients(loss), tensor_size_threshold="10MB", memory_limit="100GB")
    specs = tf.TensorSpec([8192, 512]), tf.TensorSpec([512, 512])
    assert len(tf.function(with_gradients(loss)).get_concrete_function(*specs).graph.get_operations()) > 2000
    report = function.explain(*specs)
    assert "block_150/dense" not in show(report)
    header = browser.find_element(By.TAG_NAME, "header")
    assert header.rect["y"] + header.rect["height"] < 400 and "To change:" in header.text
    assert browser.execute_script("return document.body.scrollHeight") < 4000
    row = browser.find_element(By.XPATH, """//tr[td[starts-with(., "MatMul 'block*/dense'")]]""")
    assert "300 ×" in row.text
    row.find_element(By.TAG_NAME, "summary").click()
    assert "block_150/dense" in row.text
    overflowing = """return [...document.querySelectorAll('g text')].filter(
        text => text.getBBox().width > text.parentNode.querySelector('rect').getBBox().width).length"""
    assert browser.execute_script(overflowing) == 0


def test_markup_in_a_function_s_name_and_its_file_s_stays_text(browser, show):
    def fn(x):
        return tf.exp(tf.matmul(x, x, transpose_b=True)) @ x

    fn.__name__, fn.__code__ = MARKUP, fn.__code__.replace(co_filename=f"{MARKUP}.py")
    report = tf_xopt.function(fn, memory_limit="1MB", autograph=False).explain(tf.TensorSpec([2000, 3]))
    assert f"{MARKUP}.py:" in show(report) and browser.title == report.name != "1"


def test_markup_in_a_layer_s_name_stays_text(browser, show):
    specs = [tf.TensorSpec([2000, width]) for width in (3, 3, 1)]
    graph_def = tf.function(kernel_product).get_concrete_function(*specs).graph.as_graph_def()
    name = MARKUP.replace(":", "")
    for node in graph_def.node:
        node.name = f"{name}/{node.name}"
        node.input[:] = [f"{name}/{source}" for source in node.input]
    assert f"{name}/Exp" in show(tf_xopt.optimize_graph_def(graph_def, memory_limit="1MB")[1])
    assert browser.title == "graph"
