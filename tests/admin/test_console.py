"""The web console, in headless Chromium, as the nodes serve it."""

import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from playwright.sync_api import expect, sync_playwright
from waiting import wait_for

HOSTILE = "<img/src=x/onerror=alert(1)>"
# Runs a command on a host of that name.
RENAMED = "import os, socket, sys; socket.sethostname(sys.argv[1]); os.execvp('sh', sys.argv[2:])"
FLOWING = re.compile(r"[\d.]+ [KMG]iB/s")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "install Debian's chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser, api):
    """At the sign-in. The test fails if the page logs an error, or asks for anything outside."""
    faults, origin = [], api.urls[0] + "/"

    def note_message(message):
        # Chromium logs each refusal of the API, which the tests bring about.
        is_call = re.search(r"/v1/|/console/viewer", message.location["url"])
        if message.type in ("error", "warning") and not is_call:
            faults.append(message.text)

    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.on("console", note_message)
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda it: it.url.startswith(origin) or faults.append(it.url))
        assert "default-src 'none'" in page.goto(origin).headers["content-security-policy"]
        yield page
    assert faults == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def visit(page, name):
    page.get_by_role("link", name=name, exact=True).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(name)


def sign_in(page, secret):
    page.get_by_label("Administrator token").fill(secret)
    press(page, "Sign in")


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def assert_fits(page):
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_only_a_working_token_gets_in_and_a_read_only_one_is_offered_no_change(page, api):
    sign_in(page, api.secret[:-1] + "x")
    expect(page.get_by_role("alert")).to_contain_text("The token is refused")
    assert page.evaluate("sessionStorage.length") == 0

    monitor = {"name": "console-monitor", "administrator": True, "read_only": True}
    sign_in(page, api.call("POST", "/v1/tokens", monitor)[1]["secret"])
    visit(page, "Filesystems")
    page.reload()
    expect(page.get_by_role("button", name="Mount default")).to_be_visible()
    expect(page.get_by_role("button", name=re.compile("New|Resize|Delete"))).to_have_count(0)

    assert api.call("DELETE", "/v1/tokens/console-monitor")[0] == 204
    expect(page.get_by_role("alert")).to_contain_text("The token is refused")
    sign_in(page, api.secret)
    expect(page.get_by_role("button", name="Delete default")).to_be_visible()
    press(page, "Sign out")
    expect(page.get_by_label("Administrator token")).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_the_charts_follow_real_reads_and_writes(page, api, cluster, top):
    stop = Event()

    def work():
        block = os.urandom(1 << 20)
        with cluster.mounted() as other:
            while not stop.wait(0.1):
                (top / "charted").write_bytes(block)
                assert len((other / "charted").read_bytes()) == len(block)
        (top / "charted").unlink()

    with ThreadPoolExecutor() as pool:
        working = pool.submit(work)
        try:
            sign_in(page, api.secret)
            expect(region(page, "Health")).to_contain_text("3 of 3 nodes up")
            expect(region(page, "Capacity")).to_contain_text(re.compile(r"of [\d.]+ GiB"))
            expect(region(page, "Throughput").locator("dd")).to_have_text([FLOWING, FLOWING])
            expect(region(page, "Read latency").locator("dd").first).to_have_text(
                re.compile(r"[\d.]+ [µm]?s")
            )
            curve = region(page, "Throughput").locator(".curve").first
            expect(curve).not_to_have_attribute("d", curve.get_attribute("d"))
            visit(page, "Nodes")
            expect(page.get_by_role("row").filter(has_text=FLOWING).first).to_contain_text(
                "Serving"
            )
        finally:
            stop.set()
            working.result(timeout=60)


def test_a_filesystem_is_made_resized_mounted_and_deleted_in_a_narrow_window(page, api, cluster):
    name = "made-in-the-console-" + "x" * 43
    path, dialog = f"/v1/filesystems/{name}", page.get_by_role("dialog")
    page.set_viewport_size({"width": 360, "height": 740})
    sign_in(page, api.secret)
    visit(page, "Filesystems")

    press(page, "New filesystem")
    for wrong, why in [(HOSTILE, f"“{HOSTILE}” can't be"), ("default", "is taken")]:
        dialog.get_by_label("Name").fill(wrong)
        press(page, "Create")
        expect(dialog.get_by_role("alert")).to_contain_text(why)
    dialog.get_by_label("Name").fill(name)
    dialog.get_by_label("Protection").select_option("2x")
    dialog.get_by_label("Quota").fill("1.5")
    press(page, "Create")
    row = page.get_by_role("row").filter(has_text=name)
    expect(row).to_contain_text("of 1.5 GiB")
    made = api.call("GET", path)[1]
    assert (made["protection"], made["quota_bytes"]) == ("2x", 3 << 29)

    press(page, f"Resize {name}")
    expect(dialog.get_by_label("Quota")).to_have_value("1.5")
    dialog.get_by_label("Quota").fill("2")
    dialog.get_by_label("Unit").select_option(label="TiB")
    dialog.get_by_label("Most files").fill("500")
    press(page, "Save")
    expect(row).to_contain_text("of 2 TiB")
    resized = api.call("GET", path)[1]
    assert (resized["quota_bytes"], resized["quota_files"]) == (2 << 40, 500)

    point = cluster.folder / "it's $(a) `mount`; here"
    press(page, f"Mount {name}")
    dialog.get_by_label("Mount point").fill(str(point))
    press(page, "Copy command")
    expect(page.get_by_text("Copied the mount command")).to_be_visible()
    command = page.evaluate("navigator.clipboard.readText()")
    # In the foreground, so that the test can end it.
    command = command.replace("sluicefs mount", f"exec {cluster.binary} mount")
    shell = ["sh", "-c", command.removesuffix(" --daemon")]
    with cluster.running("unshare", "--uts", sys.executable, "-c", RENAMED, HOSTILE, *shell):
        wait_for("the copied command's mount", point.is_mount)
        visit(page, "Clients")
        expect(row.filter(has_text=HOSTILE)).to_contain_text("sluicefs mount")
        for each in ["Clients", "Overview", "Nodes", "Filesystems"]:
            visit(page, each)
            assert_fits(page)
        assert page.locator("img:not(.brand img)").count() == 0

        press(page, f"Delete {name}")
        dialog.get_by_label("Type its name").fill(name[:-1])
        expect(dialog.get_by_role("button", name="Delete for good")).to_be_disabled()
        dialog.get_by_label("Type its name").fill(name)
        press(page, "Delete for good")
        expect(dialog.get_by_role("alert")).to_contain_text("The filesystem has clients")
        assert api.call("GET", path)[0] == 200

    dialog.get_by_label("Even if clients are connected").check()
    press(page, "Delete for good")
    expect(row).to_have_count(0)
    assert api.call("GET", path)[0] == 404


def test_it_shows_a_repair_and_says_when_its_node_is_out_of_reach(page, api):
    """The cluster is shared, so these states are edits of its real answer."""
    status = api.call("GET", "/v1/status")[1] | {"healthy": False, "degraded_chunks": 200}
    status["nodes"][2]["up"] = False
    page.route("**/v1/status", lambda route: route.fulfill(json=status))
    page.clock.install()
    sign_in(page, api.secret)
    expect(region(page, "Health")).to_contain_text("Degraded")
    expect(page.get_by_text("Node 3 is down")).to_be_visible()
    expect(region(page, "Repair")).to_contain_text("Waiting")

    status["degraded_chunks"] = 50
    status["nodes"][0]["uptime_ms"] += 2000
    status["nodes"][0]["repaired_bytes"] += 8 << 20
    page.clock.run_for(2000)
    expect(region(page, "Repair")).to_have_text("Repair75%50 chunks degraded, 4 MiB/s")

    page.context.set_offline(True)
    page.clock.run_for(2000)
    expect(page.get_by_role("alert")).to_contain_text("This node does not answer")
    page.context.set_offline(False)
    page.clock.run_for(2000)
    expect(page.get_by_text("Live", exact=True)).to_be_visible()


def test_rates_outlive_late_reports_restarts_and_outages(page):
    def status(uptime_ms, read_bytes, up=True):
        device = {"id": "a", "read_bytes": read_bytes, "written_bytes": 0, "reads": 0, "read_ns": 0}
        node = {"id": 1, "up": up, "uptime_ms": uptime_ms, "repaired_bytes": 0, "devices": [device]}
        return {"nodes": [node], "degraded_chunks": 0}

    steps = [
        (status(5000, 1000), None),
        (status(7000, 1600), 300),
        (status(7000, 1600), 300),  # The same report again.
        (status(11000, 2000), 100),
        (status(500, 50), None),  # A restart.
        (status(2500, 450), 200),
        (status(2500, 450, up=False), None),
        (status(60000, 90000), None),
        (status(62000, 90020), 10),
    ]
    script = """async (statuses) => {
        const history = new (await import("/console/chart.js")).History();
        return statuses.map((status, time) => {
            history.add(status, time);
            return history.samples.find((it) => it.time === time)?.read_bytes ?? null;
        });
    }"""
    assert page.evaluate(script, [it for it, _ in steps]) == [rate for _, rate in steps]
