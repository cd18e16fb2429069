// Signing in, polling the cluster, and choosing the page.

import { call, token } from "./api.js";
import { History } from "./chart.js";
import { $, $$, badge, clock, onSubmit, patch, stacked } from "./dom.js";
import { showFilesystems, wireDialogs } from "./filesystems.js";
import { showClients, showNodes, showOverview } from "./overview.js";

const POLL_MS = 2000;
const PAGES = new Map([
  ["overview", showOverview],
  ["filesystems", showFilesystems],
  ["nodes", showNodes],
  ["clients", showClients],
]);

/** What is known since signing in. Null while nobody is. */
let session = null;
let rangeMs = 60_000;
let timer;
/** Counts polls, so that one that has been overtaken is dropped. */
let polls = 0;

function render() {
  if (!session) return;
  const { viewer, status, problem, heardAt } = session;
  const page = PAGES.has(location.hash.slice(1)) ? location.hash.slice(1) : "overview";
  for (const part of $$("[data-page]")) part.hidden = part.dataset.page !== page;
  for (const link of $$("nav a")) link.setAttribute("aria-current", link.hash === `#${page}` ? "page" : "false");
  const title = $("nav [aria-current=page]").textContent;
  patch($("#title"), title);
  document.title = `${title} · SluiceFS`;

  document.body.classList.toggle("read-only", viewer?.read_only ?? true);
  patch($("#viewer"), viewer && stacked(viewer.name, viewer.read_only ? "Read-only" : "Administrator"));
  const link = problem ? ["bad", problem.status ? "Unavailable" : "Offline"] : ["good", "Live"];
  patch($("#link"), badge(problem || status ? link : ["plain", "Connecting"]));
  const age = status ? ` The figures below are from ${clock(heardAt)}.` : "";
  patch($("#trouble"), problem && `${problem.message} Trying again.${age}`);
  $("#loading").hidden = Boolean(status);
  $("#pages").hidden = !status;
  $("#pages").classList.toggle("stale", Boolean(problem));
  $("#new").disabled = !status;
  if (status) PAGES.get(page)({ ...session, rangeMs });
}

async function poll() {
  if (!session) return;
  clearTimeout(timer);
  const [mine, started] = [++polls, performance.now()];
  const [viewer, status, clients, problem] = await Promise.all([
    session.viewer ?? call("GET", "/console/viewer"),
    call("GET", "/v1/status"),
    call("GET", "/v1/clients?limit=1000"),
  ]).catch((problem) => [null, null, null, problem]);
  if (mine !== polls) return;
  if (problem?.status === 401) return signOut(problem.message);
  session.problem = problem;
  if (!problem) {
    Object.assign(session, { viewer, status, clients, heardAt: Date.now() });
    session.history.add(status, session.heardAt);
  }
  timer = setTimeout(poll, Math.max(POLL_MS / 4, started + POLL_MS - performance.now()));
  render();
}

function begin(viewer) {
  session = { viewer, history: new History() };
  [$("#door").hidden, $("#shell").hidden] = [true, false];
  render();
  poll();
}

function signOut(why = "") {
  token.forget();
  session = null;
  polls++;
  for (const dialog of $$("dialog")) dialog.close();
  [$("#door").hidden, $("#shell").hidden] = [false, true];
  document.title = "Sign in · SluiceFS";
  $("#sign-in [role=alert]").textContent = why;
  $("#sign-in input").focus();
}

onSubmit($("#sign-in"), async (fields) => {
  const secret = fields.token.value.trim();
  // A header can't hold just anything, and fetch would fail as if the node were down.
  if (!/^[!-~]+$/.test(secret)) throw new Error("That is no token. Paste only the secret, which is one word.");
  const viewer = await call("GET", "/console/viewer", { secret });
  token.set(secret);
  fields.token.value = "";
  begin(viewer);
  $("#title").focus();
});
$("#sign-out").addEventListener("click", () => signOut());
$("#range").addEventListener("click", ({ target }) => {
  if (!target.value) return;
  rangeMs = target.value * 1000;
  for (const button of $$("#range button")) button.setAttribute("aria-pressed", button === target);
  render();
});
addEventListener("hashchange", () => {
  render();
  $("#title").focus();
});
wireDialogs(poll);

if (token.get()) begin();
else signOut();
