// Keeps the upstreams' panel current. The server renders and escapes it, as it does every page.
const PAUSE_MS = 1000;
const panel = document.getElementById("live");
const notice = document.getElementById("stale");
let shown = null;

async function refresh() {
  const response = await fetch("/ui/live", { signal: AbortSignal.timeout(5000) });
  if (response.status === 401) return "You are signed out. Reload the page to sign in.";
  if (!response.ok) return `The gateway answered ${response.status}. This panel is out of date.`;
  const html = await response.text();
  // Leaving it alone keeps the focus and a selection.
  if (html !== shown) panel.innerHTML = shown = html;
  return "";
}

async function keepCurrent() {
  if (!document.hidden) {
    notice.textContent = await refresh().catch(() => "The gateway does not answer. This panel is out of date.");
    notice.hidden = !notice.textContent;
  }
  setTimeout(keepCurrent, PAUSE_MS);
}

if (panel) setTimeout(keepCurrent, PAUSE_MS);
