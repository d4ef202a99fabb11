// Shows the details and counters of the service that is selected in the diagram.

import { byId, html, syncFacts } from "./dom.js";
import { bytes, count, joined, percent } from "./format.js";

const list = byId("inspector").appendChild(html("dl", { class: "facts" }));

export function showInspector(service) {
  byId("inspector").hidden = !service;
  if (!service) return;
  const { counters } = service;
  const limit = service.max_num_seqs ? ` of ${service.max_num_seqs}` : "";
  syncFacts(list, [
    ["Service", service.id],
    ["State", service.state],
    ["Address", service.address],
    ["Process", String(service.pid)],
    ["Model", service.model],
    ["Revision", service.revision],
    [
      "Runs on",
      joined(...new Set([service.device, service.backend]), counters.ranks && `${counters.ranks} ranks`),
    ],
    ["Running", counters.running != null && counters.running + limit],
    ["Waiting", count(counters.waiting)],
    ["KV in use", percent(counters.kv_cache_usage)],
    ["Device busy", service.rates.busy_seconds != null && percent(Math.min(service.rates.busy_seconds, 1))],
    ["Peak memory", bytes(counters.peak_memory_bytes)],
    ["Tokens prefilled", count(counters.prefilled_tokens)],
    ["Tokens cached", count(counters.cached_tokens)],
    ["Tokens decoded", count(counters.decoded_tokens)],
    ["KV sent", bytes(counters.kv_bytes_sent)],
    ["KV received", bytes(counters.kv_bytes_received)],
    ["KV in host memory", bytes(counters.kv_memory_bytes)],
    ["KV on disk", bytes(counters.kv_disk_bytes)],
  ]);
}
