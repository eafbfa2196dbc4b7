"""ComfyUI's real frontend in headless Chromium."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from installed import installed

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-gpu"]


@contextmanager
def browsing(comfyui, base):
    frontend = pytest.importorskip("comfyui_frontend_package", reason="needs ComfyUI's frontend package")
    playwright = pytest.importorskip("playwright.sync_api", reason='needs Playwright: pip install ".[browser]"')
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not chromium:
        pytest.skip("needs Chromium on the PATH")
    static = str(Path(frontend.__file__).with_name("static"))
    (base / "custom_nodes").mkdir()
    shutil.copy(Path(__file__).with_name("data") / "hold_queue.py", base / "custom_nodes")
    with installed(comfyui, base, "--front-end-root", static) as server, playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=QUIET)
        yield Frontend(server, browser.new_page(viewport={"width": 1900, "height": 1000}))


class Frontend:
    def __init__(self, server, page):
        self.server, self.page, self.errors = server, page, []
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.start("en")

    def start(self, language):
        settings = {"Comfy.TutorialCompleted": True, "Comfy.Locale": language, "Comfy.Minimap.Visible": False}
        self.server.request("/settings", {**settings, "Comfy.Workflow.Persist": False})
        self.page.goto(self.server.url)
        self._wait_until_ready()

    def reload(self):
        self.page.reload()
        self._wait_until_ready()

    def _wait_until_ready(self):
        self.page.wait_for_function("window.app?.vueAppReady && !!window.LiteGraph?.registered_node_types.H3LeanModel")
        self.page.wait_for_function("!!app.extensionManager.workflow.activeWorkflow && !app.extensionManager.spinner")

    def open(self, workflow):
        self.page.evaluate("async workflow => { await app.loadGraphData(workflow) }", workflow)

    def build(self, *nodes):
        """A new workflow. Each node's `links` are the places, among `nodes`, of what feeds its inputs."""
        view = {"ds": {"scale": 1, "offset": [0, 0]}}
        self.open({"nodes": [], "links": [], "version": 0.4, "last_node_id": 0, "last_link_id": 0, "extra": view})
        self.page.evaluate(
            """nodes => {
                const made = nodes.map(({type}) => LiteGraph.createNode(type))
                nodes.forEach(({widgets = {}, links = []}, place) => {
                    const node = made[place]
                    node.pos = [150 + 450 * place, 250]
                    app.graph.add(node)
                    node.widgets?.forEach(widget => widget.value = widgets[widget.name] ?? widget.value)
                    links.forEach((source, slot) => made[source].connect(0, node, slot))
                })
            }""",
            nodes,
        )

    def click_widget(self, kind, name):
        x, y = self.page.evaluate(
            """([kind, name]) => {
                app.canvas.draw(true, true)
                const [node] = app.graph.findNodesByType(kind)
                const {y} = node.widgets.find(widget => widget.name === name)
                return app.canvasPosToClientPos([node.pos[0] + node.size[0] / 2, node.pos[1] + y + 10])
            }""",
            [kind, name],
        )
        self.page.mouse.click(x, y)

    def tab(self):
        return self.page.evaluate("app.extensionManager.workflow.activeWorkflow.filename")

    def switch_to(self, tab):
        self.page.locator(".workflow-tabs").get_by_text(tab, exact=True).click()

    def missing_nodes(self):
        return self.page.evaluate(
            "app.graph.nodes.filter(node => !LiteGraph.registered_node_types[node.type]).map(node => node.type)"
        )

    def widgets(self, kind):
        """Those of the first node of that type."""
        return self.page.evaluate(
            """kind => Object.fromEntries(
                app.graph.findNodesByType(kind)[0].widgets.map(widget => [widget.name, widget.value]))""",
            kind,
        )

    def shown(self, text=""):
        """The boxes on screen that hold that text."""
        return self.page.locator(".h3lean_text:visible", has_text=text)

    def setting(self, name, value):
        self.page.evaluate("([name, value]) => app.extensionManager.setting.set(name, value)", [name, value])

    def show_help(self, kind):
        """Returns the node's title."""
        title, (x, y) = self.page.evaluate(
            """kind => {
                const [node] = app.graph.findNodesByType(kind)
                return [node.title, app.canvasPosToClientPos([node.pos[0] + 200, node.pos[1] - 15])]
            }""",
            kind,
        )
        self.page.mouse.click(x, y)
        self.setting("Comfy.RightSidePanel.IsOpen", True)
        self.page.get_by_test_id("panel-tab-info").click()
        return title

    def set_everywhere(self, **values):
        self.page.evaluate(
            """values => app.graph.nodes.flatMap(node => node.widgets ?? [])
                .filter(widget => typeof widget.value === typeof values[widget.name])
                .forEach(widget => widget.value = values[widget.name])""",
            values,
        )

    def set_on(self, title, link, **values):
        """On the node that feeds that input of the node with that title."""
        self.page.evaluate(
            """([title, link, values]) => {
                const node = app.graph.findNodeByTitle(title)
                node.getInputNode(node.findInputSlot(link)).widgets
                    .filter(widget => widget.name in values).forEach(widget => widget.value = values[widget.name])
            }""",
            [title, link, values],
        )

    def run(self):
        """Returns the types of the nodes whose progress the page was told of."""
        self.press_run()
        assert self.outcome() == "success"
        return set(self.page.evaluate("run.progress"))

    def wait_until_idle(self):
        while any(self.server.request("/queue").values()):
            self.page.wait_for_timeout(100)

    def outcome(self):
        return self.page.wait_for_function("run.end").json_value()

    @contextmanager
    def run_held_back(self):
        """Presses Run, and lets the request reach the server only afterwards."""
        held = []
        self.page.route("**/prompt", lambda route: held.append(route), times=1)
        self._listen()
        with self.page.expect_request("**/prompt"):
            self.page.get_by_test_id("queue-button").click()
        yield
        held[0].continue_()

    @contextmanager
    def queue_held_up(self):
        """What is queued meanwhile starts only afterwards."""
        with tempfile.NamedTemporaryFile(dir=self.server.log.parent) as file:
            self.server.queue({"0": {"class_type": "HoldQueue", "inputs": {"file": file.name}}})
            yield

    def press_run(self, accepted=True):
        self._listen()
        with self.page.expect_response(lambda reply: reply.url.endswith("/prompt") and reply.request.post_data) as sent:
            self.page.get_by_test_id("queue-button").click()
        assert sent.value.ok == accepted, sent.value.text()

    def _listen(self):
        self.page.evaluate(
            """() => {
                window.listening?.abort()
                const {signal} = window.listening = new AbortController()
                const run = window.run = {progress: []}
                const on = (event, handler) => app.api.addEventListener(event, handler, {signal})
                on("progress", ({detail}) => run.progress.push(app.graph.getNodeById(detail.node)?.type))
                on("execution_success", () => run.end = "success")
                on("execution_error", ({detail}) => run.end = detail.exception_message)
            }"""
        )
