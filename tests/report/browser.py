"""Headless Chromium, for tests of pages. It is given local files only, and resolves no host name."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

# Runs after the page's own script, and leaves its answer where the dump of the document shows it.
PROBE = """<script>
const $ = (selector) => document.querySelector(selector);
const $$ = (selector) => Array.from(document.querySelectorAll(selector));
const answer = document.createElement("output");
try { answer.textContent = JSON.stringify({value: (() => { %s })(), errors}); }
catch (error) { answer.textContent = JSON.stringify({errors: [String(error)]}); }
document.body.append(answer);
</script>"""
LISTENER = "<script>const errors = []; addEventListener('error', (event) => errors.push(event.message));</script>"


def chromium(page, *options):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium on the PATH")
    command = [
        program,
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-dev-shm-usage",
        "--disable-sync",
        "--no-first-run",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={page.parent / 'profile'}",
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),  # It refuses root otherwise.
        *options,
        page.as_uri(),
    ]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, check=True).stdout


def evaluate(page, script, folder):
    """What the body of a JavaScript function returns once the page has loaded, which it must without an error."""
    path = folder / "page.html"
    probed = page.replace("<body>", f"<body>{LISTENER}").replace("</body>", f"{PROBE % script}</body>")
    path.write_text(probed, encoding="utf-8")
    document = chromium(path, "--window-size=1280,900", "--dump-dom")
    answer = json.loads(html.unescape(re.findall("<output>(.*?)</output>", document, re.S)[-1]))
    assert answer["errors"] == []
    return answer["value"]
