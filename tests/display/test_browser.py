"""The views in Chromium, in exported HTML and in JupyterLab. SHARDAX_SCREENSHOTS names a folder for pictures."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import shardax as sx
from tests.meshes import mesh_of

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
HOSTILE = "</script><img src=x onerror=alert(1)>\"'&amp;"

pytestmark = pytest.mark.browser


def model(step=0):
    rng = np.random.default_rng(0)
    kinds = {"attn.q": 0.02, "attn.out": 0.01, "mlp.up": 0.05, "mlp.down": 0.03}
    tensors = {
        f"layers.{i}.{kind}": rng.normal(0, size, (24, 40)) for i in range(12) for kind, size in kinds.items()
    }
    tensors["layers.7.mlp.down"][:, 13] *= 30**step
    tensors["layers.3.attn.q"][5, 6] = np.nan if step > 1 else 0
    return jax.tree.map(
        np.float32, tensors | {"embedding": rng.normal(size=(50, 24)), HOSTILE: np.full(2, step)}
    )


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    assert CHROMIUM, "These tests need Chromium on the PATH. `make test-browser` installs Debian's."
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=CHROMIUM)
        yield launched
        launched.close()


@pytest.fixture
def opened(browser, tmp_path, request):
    """Gives a function that exports its values as a notebook's outputs, and opens that with no network."""
    import nbconvert
    import nbformat.v4 as v4

    problems = []
    pages = []

    def open_page(*values, theme="light", scripts=True):
        outputs = [v4.new_output("display_data", {"text/html": value._repr_html_()}) for value in values]
        notebook = v4.new_notebook(cells=[v4.new_code_cell(outputs=[output]) for output in outputs])
        path = tmp_path / "exported.html"
        path.write_text(nbconvert.HTMLExporter(theme=theme).from_notebook_node(notebook)[0], "utf-8")
        page = browser.new_page(java_script_enabled=scripts, viewport={"width": 1200, "height": 700})
        pages.append(page)
        page.route(lambda url: not url.startswith(("file:", "data:")), lambda route: route.abort())
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", lambda error: problems.append(error) if "mermaid" not in str(error) else None)
        page.goto(path.as_uri())
        if scripts:
            page.wait_for_function("!document.querySelector('.shardax-view:not(.live)')")
        return page

    yield open_page
    for page in pages:
        if folder := os.environ.get("SHARDAX_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{request.node.name}.png"), full_page=True)
        page.close()
    assert not problems


def names(view):
    return [text.strip("▸▾ \xa0") for text in view.locator("tbody tr td:first-child").all_inner_texts()]


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_statistics_unfold_sort_and_filter_and_the_picture_finds_the_bad_tensor(opened, theme):
    page = opened(sx.stats(model(2)), theme=theme)
    assert names(page) == [
        HOSTILE,
        "embedding",
        *(f"layers.*.{k}" for k in ("attn.out", "attn.q", "mlp.down", "mlp.up")),
    ]
    assert page.locator(".shardax-view img").count() == 0
    text = page.locator(".shardax-view svg text").first.evaluate("node => getComputedStyle(node).fill")
    assert ("255, 255, 255" in text) == (theme == "dark")

    page.get_by_role("button", name="max abs").click()
    page.get_by_role("button", name="layers.*.mlp.down").click()
    assert names(page)[:2] == ["layers.*.mlp.down", "layers.7.mlp.down"]

    page.get_by_label("Filter").fill("LAYERS.1*. up")
    assert sorted(names(page)) == [f"layers.{index}.mlp.up" for index in ("*", 1, 10, 11)]

    page.locator("rect.cell[fill='#f0303c']").click()
    assert names(page)[0] == "layers.3.attn.q" and "Largest channels of axis 1: 6 (NaN)" in names(page)[1]


def test_checkpoints_plans_and_models_unfold_and_sort_by_size(opened):
    tree = model()
    layout = {"mesh": mesh_of(x=3), "layouts": sx.Flat("x")}
    page = opened(sx.open(tree), sx.plan(tree, tree, **layout), sx.show(sx.shard(tree, **layout)))
    assert page.locator(".shardax-view").count() == 3
    for view, size in zip(
        page.locator(".shardax-view").all(), ("stored", "per device", "per device"), strict=True
    ):
        for _ in range(2):
            view.get_by_role("button", name=size).click()
        assert names(view)[:2] == [HOSTILE, "embedding"]
        view.get_by_role("button", name="layers.*.attn.q").click()
        assert {f"layers.{index}.attn.q" for index in range(12)} < set(names(view))


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_differences_history_and_heat_maps_show(opened, theme):
    found = sx.diff(model(0), model(1))
    flat = sx.shard(np.tile(model(2)["layers.3.attn.q"], (2, 2)), sx.Flat("x"), mesh=mesh_of(x=5))
    maps = [sx.display.heat_map(tensor) for tensor in (found["layers.7.mlp.down"], found[HOSTILE], flat)]
    page = opened(found, sx.history({100 * step: model(step) for step in range(3)}), *maps, theme=theme)
    changes, history = page.locator(".shardax-view").all()
    changes.get_by_role("button", name="by at most").click()
    assert names(changes)[0] == "layers.*.mlp.down"
    assert history.locator("td.alarm").all_inner_texts() == ["▸ layers.*.attn.q", "200"]
    assert page.get_by_text("not finite at 200", exact=True).first.is_visible()
    sizes = page.evaluate("""() => Promise.all([...document.querySelectorAll('svg image')].map(async node => {
        const picture = Object.assign(new Image(), {src: node.getAttribute('href')});
        await picture.decode();
        return [picture.height, picture.width];
    }))""")
    assert sizes[::2] == [[24, 40], [1, 2], [48, 80]]


@pytest.fixture
def lab(tmp_path):
    """The address of a JupyterLab on this machine, which serves `tmp_path` and asks no other host."""
    folders = ("JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR")
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--LabApp.extension_manager=readonly"]
    options += ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    environment = os.environ | dict.fromkeys(folders, str(tmp_path / "jupyter"))
    with subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=environment
    ) as server:
        try:
            while not (found := list(tmp_path.glob("jupyter/jpserver-*-open.html"))):
                assert server.poll() is None
                time.sleep(0.2)
            about = json.loads(next(found[0].parent.glob("jpserver-*.json")).read_text())
            yield about["url"], about["token"]
        finally:
            server.terminate()


def test_in_jupyterlab_a_view_works_when_it_is_run_and_when_it_is_opened_again(browser, lab, tmp_path):
    import nbformat

    sx.export(model(2), tmp_path / "weights")
    cell = nbformat.v4.new_code_cell("import shardax as sx\nsx.stats('weights')")
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=[cell], metadata=kernel), tmp_path / "look.ipynb")
    address, token = lab
    page = browser.new_page(viewport={"width": 1400, "height": 800})
    page.set_default_timeout(120_000)
    page.route(lambda url: not url.startswith(address), lambda route: route.abort())
    page.goto(f"{address}lab/tree/look.ipynb?token={token}")
    page.get_by_text("| Idle").wait_for()
    page.locator(".jp-Cell .cm-content").click()
    page.keyboard.press("Control+Enter")
    for _ in range(2):
        view = page.locator(".shardax-view.live")
        view.get_by_label("Filter").press_sequentially("3.attn.q")  # keys that are commands outside an input
        assert names(view)[0] == "layers.3.attn.q" and page.locator(".jp-Cell").count() == 1
        if folder := os.environ.get("SHARDAX_SCREENSHOTS"):
            page.screenshot(path=Path(folder, "lab.png"))
        with page.expect_response(
            lambda response: response.request.method == "PUT" and "contents" in response.url
        ):
            page.keyboard.press("Control+s")
        page.reload()
    page.close()


def test_without_scripts_the_folded_table_shows(opened):
    page = opened(sx.stats(model(2)), scripts=False)
    assert {"layers.{0-11}.attn.q", HOSTILE} < set(names(page))
    assert page.get_by_text("NaNs or infinities are in layers.3.attn.q.").is_visible()


def test_a_hundred_thousand_tensors_take_under_2_mb_and_unfold_a_page_at_a_time(opened):
    view = sx.open({"w": jax.ShapeDtypeStruct((2, 3), np.float32)})["w"]
    figure = sx.show(sx.open({f"layers.{i}.experts.{e}.w": view for i in range(250) for e in range(400)}))
    assert len(figure.html) < 2e6
    page = opened(figure)
    page.get_by_role("button", name="layers.*.experts.*.w").click()
    page.get_by_role("button", name="... 50 more").click()
    page.get_by_role("button", name="layers.249.experts.*.w").click()
    assert len(names(page)) == 1 + 250 + 200 + 1 and "layers.249.experts.199.w" in names(page)
