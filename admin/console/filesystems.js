// The list of filesystems, and the dialogs that create, resize, delete and mount one.

import { call } from "./api.js";
import { $, $$, UNITS, UNKNOWN, badge, bar, count, counted, element, empty } from "./dom.js";
import { onSubmit, patch, size, stacked, table, toast } from "./dom.js";

/** Powers of 1024: MiB to PiB. */
const QUOTA_POWERS = [2, 3, 4, 5];
const USUAL_POWER = 3;
const PROTECTIONS = ["3x", "2x", "2+1", "4+2", "6+2", "8+2", "8+3", "16+4", "1x"];

let latest;
/** The filesystem that the open dialog is about. */
let subject;

function state(filesystem) {
  if (filesystem.leader === null) return ["bad", "No quorum"];
  if (filesystem.unreadable_chunks) return ["bad", "Unreadable data"];
  if (filesystem.degraded_chunks) return ["warn", "Degraded"];
  const { bytes, files, quota_bytes, quota_files } = filesystem;
  const isFull = bytes >= (quota_bytes ?? Infinity) || files >= (quota_files ?? Infinity);
  return isFull ? ["warn", "At its quota"] : ["good", "Healthy"];
}

function used({ bytes, quota_bytes }) {
  if (bytes === null) return UNKNOWN;
  return quota_bytes
    ? element("div", `${size(bytes)} of ${size(quota_bytes)}`, bar(bytes, quota_bytes))
    : element("div", size(bytes), element("small", "No quota"));
}

function describeProtection(text) {
  const [data, parity] = text.split("+").map((part) => parseInt(part));
  if (parity) return { nodes: data + parity, label: `${text} erasure coding` };
  return { nodes: data, label: data === 1 ? "1 copy, unprotected" : `${data} copies` };
}

export const filesystemColumns = {
  name: ["Name", (it) => stacked(it.name, describeProtection(it.protection).label), "name"],
  state: ["State", (it) => badge(state(it))],
  used: ["Used", used, "gauge"],
  files: ["Files", (it) => count(it.files) + (it.quota_files ? ` of ${count(it.quota_files)}` : ""), "number"],
};

export const noFilesystems = () => empty("No filesystems yet", "Each has its own protection, quota and tokens.");

export function showFilesystems(view) {
  latest = view;
  const all = view.status.filesystems.toSorted((a, b) => a.name.localeCompare(b.name));
  const actions = ({ id, name, leader }) => {
    const button = (selector, label, disabled) =>
      element(selector, { value: id, name: label.toLowerCase(), "aria-label": `${label} ${name}`, disabled }, label);
    return [
      button("button", "Mount"),
      // Without a quorum its limits are unknown, and the form would offer to lift them.
      button("button.changes", "Resize", leader === null),
      button("button.changes.wary", "Delete"),
    ];
  };
  const columns = [...Object.values(filesystemColumns), ["Actions", actions, "actions"]];
  patch($("#filesystem-list"), all.length ? table("Filesystems", columns, all, (it) => it.id) : noFilesystems());
}

/** Zero is no limit. */
function quotaBytes({ amount, unit }) {
  const bytes = Math.ceil(Number(amount.value) * 1024 ** unit.value);
  if (!Number.isSafeInteger(bytes)) throw new Error("A quota must be under 8 PiB. Leave it empty for no limit.");
  return bytes;
}

/** One word of a POSIX shell. */
const quoted = (word) => (/^[\w./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

function showCommand({ path, readOnly }) {
  const [name, point] = [subject.name, path.value].map(quoted);
  const flags = readOnly.checked ? "--daemon --read-only" : "--daemon";
  $("#mount pre").textContent = `mkdir -p ${point} && sluicefs mount ${name} ${point} ${flags}`;
}

const pathOf = ({ name }) => `/v1/filesystems/${encodeURIComponent(name)}`;

// Each `open` fills its form in. Each `submit` returns what to tell the user.
const dialogs = {
  create: {
    open({ protection }) {
      const nodes = latest.status.nodes.filter((it) => it.devices.length && !it.draining && !it.lost).length;
      const fitting = PROTECTIONS.filter((text) => text === "1x" || describeProtection(text).nodes <= nodes);
      protection.replaceChildren(...fitting.map((text) => new Option(describeProtection(text).label, text)));
    },
    async submit(fields) {
      const name = fields.name.value.trim();
      if (!/^[A-Za-z0-9][\w.-]*$/.test(name)) throw new Error(`“${name}” can't be a filesystem's name.`);
      // The API would take a create with the same settings for a repeat, and succeed.
      if (latest.status.filesystems.some((it) => it.name === name)) throw new Error(`“${name}” is taken.`);
      const body = { name, protection: fields.protection.value, quota_bytes: quotaBytes(fields) };
      await call("POST", "/v1/filesystems", { body });
      return `Created ${name}`;
    },
  },
  resize: {
    open({ amount, unit, files }) {
      const { bytes, quota_bytes, quota_files } = subject;
      $("#resize .about").textContent =
        `It holds ${size(bytes)}. Mounts see the new limits without a remount, and a lower one deletes nothing.`;
      if (quota_bytes) {
        unit.value = QUOTA_POWERS.findLast((power) => quota_bytes >= 1024 ** power) ?? QUOTA_POWERS[0];
        amount.value = quota_bytes / 1024 ** unit.value;
      }
      files.value = quota_files ?? "";
    },
    async submit(fields, filesystem) {
      const body = { quota_bytes: quotaBytes(fields), quota_files: Number(fields.files.value) };
      await call("PATCH", pathOf(filesystem), { body });
      return `Resized ${filesystem.name}`;
    },
  },
  delete: {
    open({ confirm }) {
      const { name, files, bytes } = subject;
      const clients = latest.clients.items.filter((it) => it.filesystem === name).length;
      const data = files === null ? "its files" : `its ${counted(files, "file")} (${size(bytes)})`;
      $("#delete .about").textContent =
        `This deletes ${data}, its snapshots and its tokens, and can't be undone.` +
        (clients ? ` It has ${counted(clients, "client")} connected.` : "");
      confirm.disabled = true;
    },
    edit({ name, confirm }) {
      confirm.disabled = name.value.trim() !== subject.name;
    },
    async submit({ force }, filesystem) {
      await call("DELETE", `${pathOf(filesystem)}?force=${force.checked}`);
      return `Deleted ${filesystem.name}`;
    },
  },
  mount: {
    open(fields) {
      fields.path.value = `/mnt/${subject.name}`;
      showCommand(fields);
    },
    edit: showCommand,
    async submit() {
      try {
        await navigator.clipboard.writeText($("#mount pre").textContent);
      } catch {
        getSelection().selectAllChildren($("#mount pre"));
        throw new Error("The browser refused the clipboard. The command is selected; copy it yourself.");
      }
      return "Copied the mount command";
    },
  },
};

function open(id, filesystem) {
  const [dialog, form] = [$(`#${id}`), $(`#${id} form`)];
  subject = filesystem;
  form.reset();
  $("[role=alert]", form).replaceChildren();
  $(".subject", form)?.replaceChildren(subject.name);
  dialogs[id].open(form.elements);
  dialog.showModal();
}

/** `refresh` is called after each dialog's work. */
export function wireDialogs(refresh) {
  for (const select of $$("select[name=unit]")) {
    select.append(...QUOTA_POWERS.map((it) => new Option(UNITS[it], it, it === USUAL_POWER)));
  }
  for (const [id, { edit, submit }] of Object.entries(dialogs)) {
    const [dialog, form] = [$(`#${id}`), $(`#${id} form`)];
    $(".dismiss", form).addEventListener("click", () => dialog.close());
    form.addEventListener("input", () => edit?.(form.elements));
    onSubmit(form, async (fields) => {
      toast(await submit(fields, subject));
      dialog.close();
      refresh();
    });
  }
  $("#new").addEventListener("click", () => open("create"));
  $("#filesystem-list").addEventListener("click", ({ target }) => {
    const button = target.closest("button");
    if (button) open(button.name, latest.status.filesystems.find((it) => it.id === Number(button.value)));
  });
}
