// The deployment, drawn from /stats and /health. Each card says whether its figures are measured or planned.

import { h } from "./dom.js";
import { bytes, counted, number, percent } from "./format.js";

export const SPEED_SAMPLES = 40;
const STAGE_MEMORY = { weights: "Weights", kv: "KV pool", experts: "Experts", expert_cache: "Expert cache" };

/** `speeds` are recent decode rates, oldest first. */
export function picture(stats, speeds) {
  const { stages, shards } = stats.deployment;
  const flow = [router(stats), arrow("then"), engine(stats), arrow("then"), stageGroup(stages)];
  if (shards.length) flow.push(arrow("exchanging with", "both"), shardGroup(stats));
  return [activity(stats, speeds), h("div", { class: "flow" }, flow), prefixCache(stats), hardware(stats)];
}

/** What a model loads, or what it waits for or recovers from. Nothing if it simply runs. */
export function progress({ status, cause, progress: tasks }) {
  const rows = Object.entries(tasks).map(([task, done]) => h("div", {}, [row(task, percent(done, 1)), bar(done, 1)]));
  if (cause && status !== "failed") rows.unshift(h("p", {}, [cause]));
  return rows.length > 0 && card("Progress", "measured", rows);
}

function activity({ running, waiting, deployment }, speeds) {
  const tile = (label, value, detail) =>
    h("div", {}, [h("dt", {}, [label]), h("dd", { class: "value" }, [value]), h("dd", {}, [detail])]);
  const peak = Math.max(1, ...speeds);
  const samples = Array.from({ length: SPEED_SAMPLES }, (_, index) => speeds.at(index - SPEED_SAMPLES) ?? 0);
  const bars = samples.map((speed) => h("i", { style: `height: ${(100 * speed) / peak}%` }));
  return card("Now", "measured", [
    h("dl", { class: "tiles" }, [
      tile("Decode", speeds.length ? number(speeds.at(-1), 1) : "–", "tok/s in all"),
      tile("Running", number(running), `of at most ${number(deployment.max_batch_size)}`),
      tile("Waiting", number(waiting), `queue of ${number(deployment.max_queue)}`),
    ]),
    h("div", { class: "history", "aria-hidden": true }, bars),
  ]);
}

function router({ served, replicas }) {
  const tokens = `${number(served.prompt_tokens)} tokens in, ${number(served.completion_tokens)} out`;
  return card("Router", "measured", [
    row(`${counted(served.requests, "request")} served`, tokens),
    replicas > 1 && row("Replicas, of which one is shown", number(replicas)),
  ]);
}

function engine({ total_pages: total, free_pages: free, preemptions, restarts, deployment }) {
  return card("Engine", "measured", [
    gauge("KV pool in use", total - free, total, deployment.page_tokens),
    preemptions > 0 && row("Preemptions", number(preemptions)),
    restarts > 0 && row("Restarts", number(restarts)),
  ]);
}

function stageGroup(stages) {
  const kinds = Object.keys(STAGE_MEMORY).filter((kind) => stages.some((stage) => stage[kind]));
  const total = (stage) => kinds.reduce((sum, kind) => sum + stage[kind], 0);
  const parts = stages.map((stage, index) => {
    const own = kinds.filter((kind) => stage[kind]);
    const segments = own.map((kind) => h("i", { class: kind, style: `width: ${(100 * stage[kind]) / total(stage)}%` }));
    return part(`Stage ${index}`, stage.node, `${stage.device} · layers ${stage.layers}`, [
      h("div", { class: "bar", "aria-hidden": true }, segments),
      ...own.map((kind) => row(STAGE_MEMORY[kind], bytes(stage[kind]), kind)),
    ]);
  });
  return card("Stages", "planned", [h("ol", { class: "parts" }, parts)]);
}

function shardGroup({ deployment, experts, experts_per_token: used }) {
  const parts = deployment.shards.map((shard, index) =>
    part(`Shard ${index}`, shard.node, `${counted(shard.threads, "thread")} · CPUs ${shard.cpus}`, [
      row("Experts", bytes(shard.experts), "experts"),
    ]),
  );
  const routing = row("Each token uses", `${number(used)} of a layer's ${counted(experts, "expert")}`);
  return card("Expert shards", "planned", [h("ol", { class: "parts" }, parts), routing]);
}

function prefixCache({ cache, served, total_pages: total, deployment }) {
  const { page_tokens: size, ram_pages: ram, disk_bytes: disk } = deployment;
  return card("Prefix cache", "measured", [
    row("Prompt tokens found", percent(served.cached_tokens, served.prompt_tokens)),
    gauge("In the KV pool", cache.on_device, total, size),
    ram > 0 && gauge("In RAM", cache.in_ram, ram, size),
    cache.loaded > 0 && row("Loaded from RAM", counted(cache.loaded * size, "token")),
    disk > 0 && row(`Read from disk (${bytes(disk)} planned)`, counted(cache.read * size, "token")),
  ]);
}

function hardware(stats) {
  const { decode_experts_cached: cached, decode_experts_uploaded: uploaded, decode_experts_read: read, rates } = stats;
  const uses = cached + uploaded + read;
  const hasCache = stats.deployment.stages.some((stage) => stage.expert_cache);
  const rate = (label, value) => value > 0 && row(`${label}, at start-up`, `${number(value / 1e9, 1)} GB/s`);
  const rows = [
    stats.gpu_bytes > 0 && row("GPU memory held", bytes(stats.gpu_bytes)),
    hasCache && row("Expert-cache hits in decode", percent(cached, uses)),
    uploaded > 0 && row("Experts that a GPU read from RAM", percent(uploaded, uses)),
    rate("RAM read", rates.host_read),
    rate("Upload to a GPU", rates.upload),
    rate("GPU read", rates.gpu_read),
  ];
  return rows.some(Boolean) && card("Memory", "measured", rows);
}

function card(title, source, children) {
  const head = h("header", {}, [h("h3", {}, [title]), h("span", { class: `source ${source}` }, [source])]);
  return h("section", { class: "card", "aria-label": title }, [head, ...children]);
}

function part(title, node, detail, children) {
  const details = [node && `on ${node}`, detail].map((text) => text && h("p", { class: "detail" }, [text]));
  return h("li", {}, [h("h4", {}, [title]), ...details, ...children]);
}

function row(label, value, swatch) {
  return h("p", { class: "row" }, [h("span", {}, [swatch && h("i", { class: swatch }), label]), h("b", {}, [value])]);
}

function gauge(label, pages, most, pageTokens) {
  const tokens = `${number(pages * pageTokens)} of ${counted(most * pageTokens, "token")}`;
  return h("div", {}, [row(label, tokens), bar(pages, most)]);
}

function bar(value, most) {
  const fill = h("i", { class: "kv", style: `width: ${(100 * value) / most}%` });
  return h("div", { class: "bar", "aria-hidden": true }, [value > 0 && fill]);
}

function arrow(label, kind = "") {
  return h("div", { class: `arrow ${kind}`, role: "img", "aria-label": label });
}
