// Formats numbers for display. Each function returns "" for a missing value.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const optional = (write) => (value) => (value == null ? "" : write(value));

export const count = optional((value) =>
  compact.format(value < 10 ? Math.round(value * 10) / 10 : Math.round(value)),
);

export const percent = optional((fraction) => `${Math.round(100 * fraction)}%`);

export const duration = optional((seconds) => {
  if (seconds < 0.9995) return `${short.format(Math.round(seconds * 1e4) / 10)} ms`;
  return seconds < 120 ? `${short.format(seconds)} s` : `${short.format(seconds / 60)} min`;
});

export const bytes = optional((size) => {
  const units = ["B", "kB", "MB", "GB", "TB", "PB"];
  const power = Math.min(Math.floor(Math.log10(Math.max(size, 1)) / 3), units.length - 1);
  return `${short.format(Math.round(size) / 1000 ** power)} ${units[power]}`;
});

export function ago(seconds) {
  if (seconds < 1) return "now";
  if (seconds < 100) return `${Math.round(seconds)} s ago`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min ago` : `${Math.round(seconds / 3600)} h ago`;
}

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const joined = (...parts) => parts.filter(Boolean).join(" · ");

export const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);
