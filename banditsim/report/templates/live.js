// An open page loads its own address in a hidden frame, and that copy posts its content back. Unlike fetch(), this
// also works for a file on disk. The content is then swapped in place, so the reader's position is kept.
(() => {
  const isFile = location.protocol === "file:";
  const main = document.querySelector("main");
  if (window.parent !== window) {
    const copy = { content: main.innerHTML, title: document.title };
    window.parent.postMessage(copy, isFile ? "*" : location.origin);
    return;
  }

  const MISSES_ALLOWED = 2;
  const LOAD_SECONDS = 30;
  const banner = document.querySelector(".bs-contact");
  const facts = () => main.querySelector("[data-written]").dataset;
  let title = document.title;
  let heardAt = isFile ? Math.min(Date.now(), 1000 * facts().written) : Date.now();
  let misses = 0;
  let frame = null;

  function span(seconds) {
    const units = [["day", 86400], ["hour", 3600], ["minute", 60]];
    const [unit, size] = units.find(([, size]) => seconds >= 2 * size) ?? ["second", 1];
    const count = Math.max(Math.round(seconds / size), 0);
    return `${count} ${unit}${count === 1 ? "" : "s"}`;
  }

  function showContact() {
    const { source, ending, event, eventTime, written, seconds } = facts();
    const silence = (Date.now() - heardAt) / 1000;
    const heard = new Date(heardAt);
    const time = silence > 12 * 3600 ? heard.toLocaleString() : heard.toLocaleTimeString();
    // A tab in the background looks seldom, so silence counts only once looks have failed.
    const isLost = !ending && misses >= MISSES_ALLOWED && silence > 3 * seconds;
    let text = `Live. Updated at ${time}.`;
    if (ending) {
      text = `Watching ended at ${time}. ${ending}`;
    } else if (isLost) {
      text = `No contact with ${source} since ${time}, ${span(silence)} ago. What follows may be out of date. `
        + "This page keeps trying.";
    } else if (eventTime) {
      text += ` Last ${event} ${span(written - eventTime + silence)} ago.`;
    }
    if (banner.textContent !== text) banner.textContent = text;
    document.body.dataset.contact = ending ? "ended" : isLost ? "lost" : "live";
    document.title = (isLost ? "⚠ No contact · " : "") + title;
  }

  function take(copy) {
    const fresh = document.createElement("template");
    fresh.innerHTML = copy.content;
    if (fresh.content.querySelector("[data-written]").dataset.written === facts().written) return;
    const scrollers = () => [...main.querySelectorAll(".bs-scroll")];
    const offsets = scrollers().map((each) => each.scrollLeft);
    const focused = scrollers().indexOf(document.activeElement);
    const { scrollX, scrollY } = window;
    main.replaceChildren(fresh.content);
    scrollers().forEach((each, place) => (each.scrollLeft = offsets[place] ?? 0));
    scrollers()[focused]?.focus({ preventScroll: true });
    if (window.scrollY !== scrollY) window.scrollTo(scrollX, scrollY);
    title = copy.title;
    heardAt = Date.now();
    misses = 0;
  }

  async function look() {
    const address = new URL(location.href);
    address.username = address.password = address.hash = "";
    address.searchParams.set("look", Date.now());
    frame?.remove();
    frame = document.createElement("iframe");
    frame.hidden = true;
    frame.src = address;
    const written = facts().written;
    await new Promise((done) => {
      const timer = setTimeout(done, 1000 * LOAD_SECONDS);
      frame.onload = () => {
        clearTimeout(timer);
        setTimeout(done, 100); // for the message, which may come after the load
      };
      document.body.append(frame);
    });
    if (facts().written === written) misses += 1;
    showContact();
    setTimeout(look, 1000 * facts().seconds);
  }

  window.addEventListener("message", (message) => {
    if (frame && message.source === frame.contentWindow) {
      take(message.data);
      showContact();
    }
  });
  if (Date.now() - heardAt > 60_000) misses = MISSES_ALLOWED; // a file that its writer left long ago
  showContact();
  setInterval(showContact, 1000);
  setTimeout(look, 1000 * facts().seconds);
})();
