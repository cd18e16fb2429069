// Rates from the nodes' counters, and charts of them over time.

import { clock, element, patch, sum } from "./dom.js";

const KEPT_MS = 31 * 60_000;
/** Samples further apart than this are not joined. */
const GAP_MS = 15_000;
const COUNTERS = ["read_bytes", "written_bytes", "reads", "read_ns"];

/** For one second. It is timed by the node's own clock, since a report may be a second old when it is polled. */
function nodeRates(before, node) {
  const seconds = (node.uptime_ms - before.uptime_ms) / 1000;
  if (seconds <= 0) return null;
  const devices = new Map();
  for (const device of node.devices) {
    const old = before.devices.find(({ id }) => id === device.id);
    // A counter that has gone back was restarted, and its rate is unknown until the next report.
    if (!old || COUNTERS.some((name) => device[name] < old[name])) continue;
    devices.set(device.id, Object.fromEntries(COUNTERS.map((name) => [name, (device[name] - old[name]) / seconds])));
  }
  return { devices, repaired_bytes: Math.max(0, node.repaired_bytes - before.repaired_bytes) / seconds };
}

export const meanLatency = (rates) => (rates?.reads ? rates.read_ns / rates.reads : null);

export class History {
  samples = [];
  /** The most degraded chunks since there were none. */
  worstDegraded = 0;
  #nodes = new Map();

  add(status, time) {
    const nodes = new Map();
    for (const node of status.nodes.filter((it) => it.up && it.uptime_ms)) {
      const last = this.#nodes.get(node.id);
      const isOldReport = last?.node.uptime_ms === node.uptime_ms;
      nodes.set(node.id, isOldReport ? last : { node, rates: last && nodeRates(last.node, node) });
    }
    this.#nodes = nodes;
    this.worstDegraded = status.degraded_chunks && Math.max(this.worstDegraded, status.degraded_chunks);

    const known = [...nodes.values()].map((it) => it.rates).filter(Boolean);
    if (!known.length) return;
    const devices = known.flatMap((it) => [...it.devices.values()]);
    const total = Object.fromEntries(COUNTERS.map((name) => [name, sum(devices, (it) => it[name])]));
    const mean = meanLatency(total);
    const slowest = mean === null ? null : Math.max(...devices.map(meanLatency));
    this.samples = this.samples.filter((it) => time - it.time < KEPT_MS);
    this.samples.push({ time, ...total, mean, slowest, repaired_bytes: sum(known, (it) => it.repaired_bytes) });
  }

  ratesOf(device) {
    return this.#nodes.get(device.node)?.rates?.devices.get(device.id);
  }
}

const HEIGHT = 210;
const MARGIN = { left: 72, right: 6, top: 10, bottom: 24 };
const GRID_LINES = 4;

/** The least round step between grid lines that leaves room for `most`, in units that are powers of `base`. */
function gridStep(most, base) {
  const least = most / GRID_LINES;
  const unit = base ** Math.floor(Math.log(least) / Math.log(base));
  return unit * [1, 2, 3, 5, 10, 15, 25, 50, 75, 100, 150, 250, 500, base].find((it) => it * unit >= least);
}

/** The stretches over which a series has values. */
function stretches(samples, key) {
  const all = [];
  samples.forEach((sample, index) => {
    const before = samples[index - 1];
    if (sample[key] === null) return;
    if (before?.[key] == null || sample.time - before.time > GAP_MS) all.push([]);
    all.at(-1).push(sample);
  });
  return all;
}

export class Chart {
  #root;
  #options;
  #shown = null;
  #pointerX = null;

  /** `series` maps keys of a sample to their labels. The scale goes up to `least` or more. */
  constructor(root, options) {
    [this.#root, this.#options] = [root, options];
    const point = (x) => {
      this.#pointerX = x;
      this.#draw();
    };
    root.addEventListener("pointermove", (event) => {
      const plot = event.target.closest(".plot");
      point(plot && event.clientX - plot.getBoundingClientRect().left);
    });
    root.addEventListener("pointerleave", () => point(null));
    addEventListener("resize", () => this.#draw());
  }

  show(samples, rangeMs) {
    const last = samples.at(-1)?.time ?? 0;
    const end = Date.now() - last < GAP_MS ? last : Date.now();
    this.#shown = { samples: samples.filter((it) => it.time >= end - rangeMs), end, rangeMs };
    this.#draw();
  }

  #draw() {
    if (!this.#shown || !this.#root.clientWidth) return;
    const { title, note, series, format, base, least, idle } = this.#options;
    const { samples, end, rangeMs } = this.#shown;
    const keys = Object.keys(series);
    const width = this.#root.clientWidth - 2 * parseFloat(getComputedStyle(this.#root).paddingLeft);
    const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, HEIGHT - MARGIN.bottom];
    const values = samples.flatMap((sample) => keys.map((key) => sample[key])).filter((it) => it !== null);
    const step = gridStep(Math.max(least, ...values), base);
    const x = (time) => right - ((end - time) / rangeMs) * (right - left);
    const y = (value) => bottom - (value / step / GRID_LINES) * (bottom - top);

    const distance = (sample) => Math.abs(x(sample.time) - this.#pointerX);
    const pointed = this.#pointerX === null ? null : samples.toSorted((a, b) => distance(a) - distance(b))[0];
    const marked = pointed ?? samples.find((it) => it.time === end);

    const gridLine = (_, index) => [
      element("line", { x1: left, x2: right, y1: y(index * step), y2: y(index * step) }),
      element("text", { x: left - 8, y: y(index * step) + 4, "text-anchor": "end" }, index ? format(index * step) : "0"),
    ];
    const timeLabel = (anchor, index) => {
      const time = end - rangeMs * (1 - index / 2);
      return element("text", { x: x(time), y: HEIGHT - 4, "text-anchor": anchor }, clock(time));
    };
    const curve = (key, index) =>
      element(
        `g.series-${index}`,
        stretches(samples, key).map((stretch) => {
          const line = `M${stretch.map((it) => `${x(it.time).toFixed(1)},${y(it[key]).toFixed(1)}`).join("L")}`;
          return [
            element("path.area", { d: `${line}V${bottom}H${x(stretch[0].time).toFixed(1)}z` }),
            element("path.curve", { d: `${line}h0` }),
          ];
        }),
        marked?.[key] != null && element("circle", { cx: x(marked.time), cy: y(marked[key]), r: 3.5 }),
      );
    const reading = (key, index) =>
      element(`div.series-${index}`, element("dt", series[key]), element("dd", format(marked?.[key])));
    const peak = values.length ? `peak ${format(Math.max(...values))}` : "no data";
    const middle = { x: (left + right) / 2, y: y(step * 2.4), "text-anchor": "middle" };

    patch(
      this.#root,
      element(
        "header",
        element("div", element("h2", title), element("small", pointed ? `At ${clock(pointed.time)}` : note)),
        element("dl.legend", keys.map(reading)),
      ),
      element(
        "svg.plot",
        { height: HEIGHT, role: "img", "aria-label": `${title} over time: ${peak}` },
        element("g", Array.from({ length: GRID_LINES + 1 }, gridLine), ["start", "middle", "end"].map(timeLabel)),
        keys.map(curve).reverse(),
        pointed && element("line.cursor", { x1: x(pointed.time), x2: x(pointed.time), y1: top, y2: bottom }),
        !values.some(Boolean) && element("text.idle", middle, samples.length ? idle : "Measuring…"),
      ),
    );
  }
}
