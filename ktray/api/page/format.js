// Numbers as the page words them.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

export const number = (value, decimals = 0) =>
  value.toLocaleString("en-US", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const percent = (part, whole) => (whole ? `${number((100 * part) / whole)}%` : "–");

export function bytes(size) {
  const power = Math.min(UNITS.length - 1, Math.floor(Math.log2(size || 1) / 10));
  const value = size / 1024 ** power;
  return `${number(value, power && value < 100 ? 1 : 0)} ${UNITS[power]}`;
}
