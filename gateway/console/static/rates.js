// Turns the services' counters into rates, by comparing readings that are a few seconds apart.

const WINDOW_SECONDS = 5;

let readings = new Map();

/** Return the services with `rates` (by counter) and `inflows` (KV bytes per second, by sender) added. */
export function withRates(services) {
  readings = new Map(services.map((service) => [service.id, recent(service)]));
  return services.map((service) => {
    const [first = service] = readings.get(service.id);
    const seconds = service.read_at - first.read_at;
    const ratesOf = (now = {}, then = {}) =>
      Object.fromEntries(
        Object.entries(now).map(([name, total]) => [
          name,
          seconds ? Math.max(total - (then[name] ?? 0), 0) / seconds : 0,
        ]),
      );
    return {
      counters: {},
      ...service,
      rates: ratesOf(service.counters, first.counters),
      inflows: ratesOf(service.kv_from, first.kv_from),
    };
  });
}

function recent(service) {
  if (!service.counters) return [];
  const earlier = readings.get(service.id) ?? [];
  const isWithin = ({ read_at }) => read_at < service.read_at && service.read_at - read_at <= WINDOW_SECONDS;
  return [...earlier.filter(isWithin), service];
}
