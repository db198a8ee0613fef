"""Runs JavaScript in Firefox. Playwright drives only its own build, so the page posts its result to the server."""

import json
import os
import queue
import shutil
import signal
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

_PREFERENCES = {
    "dom.webgpu.enabled": True,
    "gfx.webgpu.ignore-blocklist": True,
    "webgl.force-enabled": True,
    # Firefox is to reach nothing but the test's server, so it may not look up any name.
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "toolkit.telemetry.enabled": False,
    "toolkit.telemetry.unified": False,
    "app.normandy.enabled": False,
    "app.update.enabled": False,
    "extensions.update.enabled": False,
    "extensions.getAddons.cache.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "dom.push.connection.enabled": False,
    "browser.region.update.enabled": False,
    "browser.region.network.url": "",
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "browser.safebrowsing.downloads.enabled": False,
    "browser.safebrowsing.blockedURIs.enabled": False,
    "browser.newtabpage.enabled": False,
    "browser.newtab.preload": False,
    "browser.aboutwelcome.enabled": False,
    "browser.preonboarding.enabled": False,
    "browser.shell.checkDefaultBrowser": False,
    "browser.startup.homepage_override.mstone": "ignore",
    "termsofuse.bypassNotification": True,
}

_PAGE = """<!doctype html><link rel="icon" href="data:,"><script type="module">
const running = (async () => {{ {body} }})();
const result = await running.then((value) => ({{ value }}), (error) => ({{ error: `${{error}}` }}));
fetch("/", {{ method: "POST", body: JSON.stringify(result) }});
</script>"""


def evaluate(folder, body, timeout=180):
    """Serves the folder, and gives what the body of an async function returns on a page there."""
    program = os.environ.get("FIREFOX") or shutil.which("firefox-esr") or shutil.which("firefox")
    assert program and shutil.which("xvfb-run"), "Firefox or Xvfb was not found. scripts/check.py installs them."
    results = queue.SimpleQueue()

    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=folder)

        def do_POST(self):
            results.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_error(204)

        def log_message(self, *arguments):
            pass

    (folder / "firefox.html").write_text(_PAGE.format(body=body))
    (profile := folder / ".firefox").mkdir(exist_ok=True)
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in _PREFERENCES.items())
    (profile / "user.js").write_text("".join(lines))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_address[1]}/firefox.html"
        # Headless, it has no WebGL.
        command = ["xvfb-run", "--auto-servernum", program, "--no-remote", "--profile", profile, url]
        variables = os.environ | {"HOME": str(profile), "MOZ_CRASHREPORTER_DISABLE": "1"}
        with subprocess.Popen(command, env=variables, start_new_session=True) as browser:
            try:
                result = results.get(timeout=timeout)
            finally:
                os.killpg(browser.pid, signal.SIGTERM)
                server.shutdown()
    assert "error" not in result, result["error"]
    return result.get("value")
