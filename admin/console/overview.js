// The pages that only show: the overview, the nodes and the clients.

import { Chart, meanLatency } from "./chart.js";
import { $, UNKNOWN, badge, bar, count, counted, element, empty, latency } from "./dom.js";
import { patch, rate, size, span, stacked, sum, table } from "./dom.js";
import { filesystemColumns, noFilesystems } from "./filesystems.js";

/** How many filesystems and clients the overview lists. */
const LEADERS = 4;
const MOST_PROBLEMS = 6;

const charts = [
  new Chart($("#throughput"), {
    title: "Throughput",
    note: "At the devices, with copies and parity",
    series: { read_bytes: "Read", written_bytes: "Write" },
    format: rate,
    base: 1024,
    least: 2 ** 22,
    idle: "No reads or writes",
  }),
  new Chart($("#latency"), {
    title: "Read latency",
    note: "At the devices, without the network",
    series: { mean: "Mean", slowest: "Slowest device" },
    format: latency,
    base: 1000,
    least: 2e5,
    idle: "No reads",
  }),
];

/** Each with its tone, the gravest first. */
function problems({ nodes, filesystems }) {
  const devices = nodes.flatMap((node) => node.devices);
  const where = (device) => `Device ${device.path} of node ${device.node}`;
  const each = (tone, items, holds, text) => items.filter(holds).map((item) => [tone, text(item)]);
  return [
    ...each("bad", filesystems, (it) => it.leader === null,
      (it) => `Filesystem ${it.name} has no quorum. Bring back most of nodes ${it.voters.join(", ")}.`),
    ...each("bad", filesystems, (it) => it.unreadable_chunks,
      (it) => `Filesystem ${it.name} has ${counted(it.unreadable_chunks, "chunk")} that can't be read.`),
    ...each("warn", nodes, (it) => !it.up,
      (it) => `Node ${it.id} is down${it.maintenance_until ? " for maintenance" : ""}.`),
    ...each("warn", nodes, (it) => it.metadata_full, (it) => `The metadata disk of node ${it.id} is full.`),
    ...each("warn", devices, (it) => it.failed, (it) => `${where(it)} has failed.`),
    ...each("warn", devices, (it) => it.drive?.warnings.length,
      (it) => `${where(it)} warns: ${it.drive.warnings.join(", ")}.`),
  ];
}

const tile = (title, value, ...rest) =>
  element("section.card.tile", { "aria-label": title }, element("h2", title), element("p.figure", value), rest);

function healthTile({ healthy, nodes, filesystems }, found) {
  const isCritical = found.some(([tone]) => tone === "bad");
  const [tone, word] = isCritical ? ["bad", "Critical"] : healthy ? ["good", "Healthy"] : ["warn", "Degraded"];
  const spare = Math.min(...filesystems.map((it) => it.spare_failures ?? 0));
  const margin = spare ? `Can lose ${counted(spare, "node")}` : "No node to spare";
  return tile(
    "Health",
    element(`span.light.${tone}`, word),
    element("small", `${nodes.filter((it) => it.up).length} of ${counted(nodes.length, "node")} up`),
    filesystems.length > 0 && element("small", margin),
  );
}

function capacityTile({ used_bytes, capacity_bytes }) {
  return tile(
    "Capacity",
    size(used_bytes),
    bar(used_bytes, capacity_bytes),
    element("small", `used of ${size(capacity_bytes)} raw`),
  );
}

function repairTile({ degraded_chunks: left, misplaced_chunks: misplaced, nodes, filesystems }, history) {
  const speed = history.samples.at(-1)?.repaired_bytes;
  if (left) {
    const done = history.worstDegraded - left;
    return tile(
      "Repair",
      speed ? `${Math.floor((100 * done) / history.worstDegraded)}%` : "Waiting",
      bar(done, history.worstDegraded, "warn"),
      element("small", `${counted(left, "chunk")} degraded${speed ? `, ${rate(speed)}` : ""}`),
    );
  }
  if (filesystems.some((it) => it.degraded_chunks === null)) {
    return tile("Repair", "Unknown", element("small", "A filesystem has no quorum"));
  }
  return tile(
    "Repair",
    misplaced ? "Rebalancing" : "None needed",
    element("small", misplaced ? `${counted(misplaced, "chunk")} to move` : "No chunk is degraded"),
    element("small", `${size(sum(nodes, (it) => it.scrubbed_bytes))} scrubbed`),
  );
}

function clientsTile({ items, next }) {
  const hosts = new Set(items.map((it) => it.host || it.address));
  return tile(
    "Clients",
    `${count(items.length)}${next ? "+" : ""}`,
    element("small", `On ${counted(hosts.size, "host")}`),
    element("small", `${count(sum(items, (it) => it.load.operations))} metadata ops/s`),
  );
}

const clientColumns = {
  host: ["Host", (it) => stacked(it.host || UNKNOWN, it.address), "name"],
  filesystem: ["Filesystem", (it) => it.filesystem, "word"],
  program: ["Program", (it) => it.program || UNKNOWN, "word"],
  token: ["Token", (it) => it.token || UNKNOWN, "word"],
  read: ["Read", (it) => rate(it.load.read_bytes), "number"],
  write: ["Write", (it) => rate(it.load.written_bytes), "number"],
  operations: ["Metadata ops/s", (it) => count(it.load.operations), "number"],
};

function clientTable(columns, clients) {
  if (!clients.length) return empty("No clients are connected", "Mount a filesystem, and its host appears here.");
  return table("Clients", columns, clients, (it) => `${it.filesystem}/${it.session}`);
}

export function showOverview({ status, clients, history, rangeMs }) {
  const found = problems(status);
  const listed = found.slice(0, MOST_PROBLEMS).map(([tone, text]) => element(`p.notice.${tone}`, text));
  const more = found.length - listed.length;
  patch($("#problems"), listed, more > 0 && element("p.notice.warn", `And ${more} more.`));
  patch($("#tiles"), healthTile(status, found), capacityTile(status), repairTile(status, history), clientsTile(clients));
  for (const chart of charts) chart.show(history.samples, rangeMs);

  const card = (title, page, content) =>
    element(
      "section.card",
      element("header", element("h2", title), element("a", { href: `#${page}` }, `All ${page}`)),
      content,
    );
  const largest = status.filesystems.toSorted((a, b) => b.bytes - a.bytes).slice(0, LEADERS);
  const [{ name, state, used }, { host, filesystem, read, write }] = [filesystemColumns, clientColumns];
  patch(
    $("#leaders"),
    card("Largest filesystems", "filesystems",
      largest.length ? table("Filesystems", [name, state, used], largest, (it) => it.id) : noFilesystems()),
    card("Busiest clients", "clients", clientTable([host, filesystem, read, write], clients.items.slice(0, LEADERS))),
  );
}

export function showClients({ clients: { items, next } }) {
  patch(
    $("#client-list"),
    clientTable(Object.values(clientColumns), items),
    next && element("p.hint", `These are the busiest ${count(items.length)}.`),
  );
}

function nodeState(node) {
  if (node.maintenance_until) return ["warn", node.up ? "In maintenance" : "Down for maintenance"];
  if (!node.up) return ["bad", node.lost ? "Lost" : "Down"];
  if (node.metadata_full) return ["warn", "Metadata disk full"];
  return node.draining ? ["warn", "Draining"] : ["good", "Up"];
}

function deviceState(node, device) {
  if (!node.up) return ["plain", "Out of reach"];
  if (device.failed) return ["bad", "Failed"];
  if (device.drive?.warnings.length) return ["warn", "Warning"];
  return device.draining ? ["warn", "Draining"] : ["good", "Serving"];
}

const dotted = (...parts) => parts.filter(Boolean).join(" · ");

function deviceNote({ id, drive }) {
  const [wear, celsius] = [drive?.wear_percent, drive?.temperature_celsius];
  return dotted(id, drive?.model, wear != null && `${wear}% worn`, celsius != null && `${celsius} °C`);
}

export function showNodes({ status, history }) {
  const used = (it) =>
    element("div", `${size(it.used_bytes)} of ${size(it.capacity_bytes)}`, bar(it.used_bytes, it.capacity_bytes));
  const card = (node) => {
    const facts = dotted(
      node.control_address,
      node.rack && `rack ${node.rack}`,
      node.id === status.leader ? "leader" : status.voters.includes(node.id) && "voter",
      node.version && `version ${node.version}`,
      node.up && `up ${span(node.uptime_ms)}`,
    );
    const columns = [
      ["Device", (it) => stacked(it.path, deviceNote(it)), "name"],
      ["State", (it) => badge(deviceState(node, it))],
      ["Used", (it) => (node.up ? used(it) : UNKNOWN), "gauge"],
      ["Read", (it) => rate(history.ratesOf(it)?.read_bytes), "number"],
      ["Write", (it) => rate(history.ratesOf(it)?.written_bytes), "number"],
      ["Read latency", (it) => latency(meanLatency(history.ratesOf(it))), "number"],
    ];
    return element(
      "section.card",
      { "data-key": node.id },
      element("header", element("div", element("h2", `Node ${node.id}`), element("small", facts)), badge(nodeState(node))),
      node.devices.length
        ? table(`Devices of node ${node.id}`, columns, node.devices, (it) => it.id)
        : empty("No devices", "Give it one with sluicefs device add."),
    );
  };
  patch($("#node-list"), status.nodes.map(card));
}
