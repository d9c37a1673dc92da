const $ = id => document.getElementById(id);
// Everything that users write goes in as textContent, never as markup.
const element = (tag, fields) => Object.assign(document.createElement(tag), fields);
const url = (thread, rest = "") => `threads/${encodeURIComponent(thread)}${rest}`;
const view = $("view"), log = $("log"), box = $("text");
const UNREACHABLE = "The chat server cannot be reached.";

let thread;               // The open thread's id. The first message creates it on the server.
let threads = null;       // The list, once it has come.
let source, cursor, watchdog;
let back;                 // How far the reader has scrolled back.
let outage = "", failure = "";
let queue = Promise.resolve();
// These two outlast a reload: the messages that are not yet stored, and each thread's typed text.
let outbox = JSON.parse(sessionStorage.outbox ?? "[]");
const typedKey = of => `typed-${of}`;

// Returns the reply, or else a status of 0.
function call(address, method, body) {
  const headers = { "content-type": "application/json" }, signal = AbortSignal.timeout(120_000);
  return fetch(address, { method, headers, signal, body: JSON.stringify(body) })
    .catch(() => ({ status: 0, text: () => UNREACHABLE }));
}

function showProblems() {
  const text = [failure, outage].filter(Boolean).join(" ");
  if ($("problem").textContent !== text) $("problem").textContent = text;
}

// The conversation

const button = (textContent, onclick) =>
  element("button", { textContent, onclick, className: textContent.toLowerCase() });

function showPart(part) {
  if (part.type === "step-start") return [];
  if (part.type === "text") return element("p", { textContent: part.text, dir: "auto" });
  // The isolates keep right-to-left text from reordering the punctuation around it.
  const json = value => JSON.stringify(value, (_, v) => typeof v === "string" ? `\u2068${v}\u2069` : v);
  const call = `${part.type.slice(5)}(${json(part.input)}) → ${json(part.output ?? part.errorText ?? "…")}`;
  return element("code", { textContent: part.toolCallId ? call : `[${part.type}]` });
}

function bubble({ id, role, parts, metadata }) {
  const status = metadata?.reply_status ?? "", footer = element("footer");
  const article = element("article", { id: `m-${id}`, className: role, ariaBusy: status === "streaming" });
  const address = url(thread, `/messages/${encodeURIComponent(id)}`);
  const text = parts.filter(part => part.type === "text").map(part => part.text).join("\n");
  if (role === "user") footer.append(button("Edit", () => edit(address, text)));
  else if (status === "streaming") footer.append("Writing…");
  else footer.append(status, button("Regenerate", () => write("Not regenerated.", address, "POST")));
  article.append(...parts.flatMap(showPart), footer);
  return article;
}

// The stream covers the newest messages, from `back.first` on. Older ones come a page at a time.
async function scrollBack() {
  if (!log.firstChild || view.scrollHeight - view.clientHeight + view.scrollTop > 200) return;
  const mine = back ??= { first: log.firstChild.id, token: "" };
  if (mine.busy || mine.token === null) return;
  mine.busy = true;
  const page = await call(url(thread, `/messages?token=${encodeURIComponent(mine.token)}`))
    .then(reply => reply.json()).catch(() => null);
  mine.busy = false;
  if (!page || mine !== back) return; // After a failure, the next heartbeat tries again.
  for (const message of page.messages) {
    if (mine.isPastFirst) log.prepend(bubble(message));
    mine.isPastFirst ||= `m-${message.id}` === mine.first;
  }
  mine.token = page.token;
  scrollBack();
}

function remove(id) {
  const article = $(`m-${id}`);
  if (article && article.id === back?.first) {
    // The stream says nothing of older messages, and this change may have taken them too.
    while (article.previousSibling) article.previousSibling.remove();
    back = null;
  }
  if (article?.contains(document.activeElement)) view.focus({ preventScroll: true });
  article?.remove();
}

function reset() {
  log.replaceChildren();
  back = null;
}

function showThreads() {
  const focused = document.activeElement.closest("nav a")?.hash;
  const links = threads.map(({ id, title }) => element("a", {
    href: `#${encodeURIComponent(id)}`, textContent: title || "Empty thread", dir: "auto",
    ariaCurrent: id === thread ? "page" : null, tabIndex: -1,
  }));
  // The list is one stop for Tab, and the arrow keys move within it.
  if (links.length) (links.find(link => link.ariaCurrent) ?? links[0]).tabIndex = 0;
  const title = threads.find(({ id }) => id === thread)?.title;
  $("threads").replaceChildren(...links);
  links.find(link => link.hash === focused)?.focus({ preventScroll: true });
  $("title").textContent = title || "New thread";
  log.classList.toggle("new", !title);
}

// The connection

function setOutage(text) {
  if (outage && !text) failure = "";
  outage = text && `${text} Reconnecting…`;
  showProblems();
}

function connect() {
  source?.close();
  clearTimeout(watchdog);
  if (document.hidden) return; // A tab in the background frees one of the browser's six connections.
  // EventSource reconnects by itself, but not after an error status or on a line that goes silent.
  const expectHeartbeat = () => {
    clearTimeout(watchdog);
    watchdog = setTimeout(() => { setOutage(UNREACHABLE); connect(); }, 12_000);
  };
  const on = (name, handle) => source.addEventListener(name, event => {
    cursor = event.lastEventId || cursor;
    handle(JSON.parse(event.data));
  });
  source = new EventSource(url(thread, `/events?cursor=${encodeURIComponent(cursor)}`));
  source.onerror = () =>
    setOutage(source.readyState === source.CLOSED ? "This thread cannot be opened." : UNREACHABLE);
  on("added", message => { log.append(bubble(message)); forget(message.id); scrollBack(); });
  on("updated", message => $(`m-${message.id}`)?.replaceWith(bubble(message)));
  on("removed", remove);
  on("reset", reset);
  on("threads", list => { threads = list; showThreads(); });
  on("health", problem => { setOutage(problem); expectHeartbeat(); scrollBack(); });
  expectHeartbeat();
}

function openThread() {
  if (!location.hash) history.replaceState(null, "", `#web-${crypto.randomUUID()}`);
  thread = location.hash.slice(1);
  try { thread = decodeURIComponent(thread); } catch { /* Typed with a bare %, so not encoded. */ }
  box.value = sessionStorage[typedKey(thread)] ?? "";
  cursor = failure = "";
  reset();
  setOutbox(outbox);
  showProblems();
  if (threads) showThreads();
  connect();
}

function newThread() {
  location.hash = `web-${crypto.randomUUID()}`;
  box.focus();
}

// Writing

// Sends, edits and clears go one at a time, in the order in which they were asked for.
const inTurn = task => queue = queue.then(task);

// A 409 is no failure: another tab was first, and the stream brings what it did.
async function write(ifFailed, ...request) {
  const reply = await call(...request);
  failure = reply.ok || reply.status === 409 ? "" : `${ifFailed} ${outage ? "" : await reply.text()}`;
  showProblems();
  return reply;
}

function setOutbox(messages) {
  sessionStorage.outbox = JSON.stringify(outbox = messages);
  $("pending").replaceChildren(...outbox.filter(({ to }) => to === thread).map(({ id, text }) => {
    const item = element("li");
    item.append(element("bdi", { textContent: text }), "Sending…", button("Discard", () => forget(id)));
    return item;
  }));
}

const forget = id => setOutbox(outbox.filter(message => message.id !== id));

function giveBack(to, text) {
  sessionStorage[typedKey(to)] = [text, sessionStorage[typedKey(to)]].filter(Boolean).join("\n");
  if (to === thread) box.value = sessionStorage[typedKey(to)];
}

// Each try has the same id, so a message whose reply was lost is stored once.
async function deliver({ to, id, text }) {
  while (outbox.some(message => message.id === id)) {
    const { ok, status } = await write("Not sent.", url(to, "/messages"), "POST", { id, text });
    if (ok) return setTimeout(forget, 2000, id); // By then the stream has brought it.
    if (status >= 400 && status < 500) return forget(id), giveBack(to, text);
    await new Promise(resume => setTimeout(resume, 1000));
  }
  failure = "";
  showProblems();
}

function send(event) {
  event.preventDefault();
  const message = { to: thread, id: crypto.randomUUID(), text: box.value.trim() };
  if (!message.text) return;
  setOutbox([...outbox, message]);
  box.value = sessionStorage[typedKey(thread)] = "";
  view.scrollTop = 0;
  inTurn(() => deliver(message));
}

function edit(address, text) {
  $("edited").value = text;
  $("edit").onsubmit = event => {
    event.preventDefault();
    const to = thread, body = { id: crypto.randomUUID(), text: $("edited").value.trim() };
    if (!body.text) return;
    $("editor").close();
    inTurn(async () => (await write("Not replaced.", address, "PUT", body)).ok || giveBack(to, body.text));
  };
  $("editor").showModal();
}

box.onkeydown = $("edited").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
};
box.oninput = () => { sessionStorage[typedKey(thread)] = box.value; };
$("threads").onkeydown = event => {
  const way = { ArrowDown: "nextSibling", ArrowUp: "previousSibling" }[event.key];
  if (way) event.preventDefault(), event.target[way]?.focus();
};
$("stop").onclick = () => { write("Not stopped.", url(thread, "/stop"), "POST"); box.focus(); };
$("form").onsubmit = send;
$("cancel").onclick = () => $("editor").close();
$("new").onclick = newThread;
$("clear").onclick = () => {
  const address = url(thread, "/messages");
  if (confirm("Clear this thread?")) inTurn(() => write("Not cleared.", address, "DELETE"));
};
$("delete").onclick = () => {
  const address = url(thread);
  if (!confirm("Delete this thread?")) return;
  inTurn(() => write("Not deleted.", address, "DELETE"));
  newThread();
};
view.onscroll = scrollBack;
onhashchange = openThread;
document.onvisibilitychange = connect;
openThread();
for (const message of outbox) inTurn(() => deliver(message));
