// Keeps the upstreams' panel current, reads out the charts, shows a search's match, and keeps a new secret from being
// lost. The server renders every page.
const PAUSE_MS = 1000;
const POST_MS = 20000; // longer than the gateway takes to change a key
const panel = document.getElementById("live");
const notice = document.getElementById("stale");

// Changes only what differs, which keeps the focus, the scroll and a selection.
function patch(shown, fresh) {
  const wanted = [...fresh.childNodes];
  wanted.forEach((node, index) => {
    const old = shown.childNodes[index];
    if (!old) return shown.append(node);
    if (old.nodeName !== node.nodeName) return old.replaceWith(node);
    if (old.isEqualNode(node)) return;
    if (old.nodeType !== Node.ELEMENT_NODE) return (old.data = node.data);
    for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of node.attributes) old.setAttribute(name, value);
    patch(old, node);
  });
  while (shown.childNodes.length > wanted.length) shown.lastChild.remove();
}

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// The panel's new HTML, or why there is none.
async function fetchPanel() {
  const response = await fetch("/ui/live", { cache: "no-store", signal: AbortSignal.timeout(5000) });
  if (response.status === 401) return { problem: "You are signed out. Reload the page to sign in." };
  if (!response.ok) return { problem: `The gateway answered ${response.status}. This panel is out of date.` };
  return { html: await response.text() };
}

// A slow answer is not waited for: behind a balancer, the next request may reach a gateway that is well.
async function keepCurrent() {
  let shown = 0;
  async function refresh(number) {
    const silence = { problem: "The gateway does not answer. This panel is out of date." };
    const { html, problem = "" } = await fetchPanel().catch(() => silence);
    if (number < shown) return;
    shown = number;
    notice.textContent = problem;
    notice.hidden = !problem;
    if (problem) return;
    const fresh = document.createElement("template");
    fresh.innerHTML = html;
    patch(panel, fresh.content);
  }
  for (let number = 1; ; number++) {
    if (!document.hidden) await Promise.race([refresh(number), pause(PAUSE_MS)]);
    await pause(PAUSE_MS);
  }
}

// A mouse points at a bar and clicks it. A finger or the arrow keys choose one, and the readout is the link.
function readOut(chart) {
  const plot = chart.querySelector(".plot > svg");
  const readout = chart.querySelector(".readout");
  const bars = [...plot.querySelectorAll("a")];
  let chosen = -1;
  let isTouch = false;

  function choose(index) {
    bars[chosen]?.classList.remove("chosen");
    chosen = index;
    const bar = bars[chosen];
    readout.hidden = !bar;
    if (!bar) return;
    bar.classList.add("chosen");
    readout.textContent = `${bar.getAttribute("aria-label")} →`;
    readout.href = bar.getAttribute("href");
  }

  function point(event) {
    isTouch = event.pointerType !== "mouse";
    const { left, width } = plot.getBoundingClientRect();
    choose(within(Math.floor(((event.clientX - left) / width) * bars.length)));
  }

  const within = (index) => Math.min(Math.max(index, 0), bars.length - 1);
  plot.addEventListener("pointerdown", point);
  plot.addEventListener("pointermove", point);
  plot.addEventListener("click", (event) => isTouch && event.preventDefault());
  chart.addEventListener("pointerleave", () => isTouch || choose(-1));
  plot.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step) choose(chosen < 0 ? bars.length - 1 : within(chosen + step));
    if (event.key === "Enter" && chosen >= 0) readout.click();
  });
}

// The progress of batches, for as long as any is unfinished.
async function keepProgressCurrent(card) {
  while (card.querySelector(".in_progress, .cancelling")) {
    await pause(2 * PAUSE_MS);
    const response = document.hidden ? null : await fetch(location.href).catch(() => null);
    if (!response?.ok) continue;
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    patch(card, page.querySelector("[data-refreshes]"));
  }
}

// A second post would replace the answer to the first, which alone has the secret.
function postOnce() {
  let postedAt = 0;
  addEventListener("pageshow", () => (postedAt = 0));
  addEventListener("submit", (event) => {
    if (event.target.method !== "post") return;
    if (Date.now() - postedAt < POST_MS) event.preventDefault();
    else postedAt = Date.now();
  });
}

function offerSecret(secret) {
  const button = document.getElementById("copy");
  button.addEventListener("click", () => {
    getSelection().selectAllChildren(secret);
    // Unlike navigator.clipboard, this works over plain HTTP too.
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected: copy it by hand";
  });
  // The second half of a slow double click lands on this page, and must not lead away from it.
  addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
}

postOnce();
document.querySelectorAll(".secret").forEach(offerSecret);
// The answer to a form takes the place of its post in the history, so that a reload only reads.
const outcome = document.querySelector("[data-address]");
if (outcome) history.replaceState(null, "", outcome.dataset.address || location.href);
if (panel) keepCurrent();
document.querySelectorAll("[data-refreshes]").forEach(keepProgressCurrent);
document.querySelectorAll(".chart:has(.plot)").forEach(readOut);
// A match may be far down in a message that scrolls by itself.
addEventListener("load", () => {
  const match = document.querySelector(location.hash ? ":target mark" : ".columns mark");
  match?.scrollIntoView({ block: "center" });
});
