// Each of these, except lag, gives a dash for a figure that is not known.

const known = format => value => (value == null ? '–' : format(value));
const short = value => String(Number(value.toPrecision(value < 10 ? 2 : 3)));
const compact = new Intl.NumberFormat('en', {notation: 'compact', maximumSignificantDigits: 3});

export const count = known(value => (value < 1e5 ? value.toLocaleString('en') : compact.format(value)));
export const rate = known(value => `${value < 10 ? short(value) : count(Math.round(value))}/s`);
export const percent = known(share => `${Math.round(100 * share)}%`);

export const duration = known(seconds => {
  if (seconds === 0) return '0 s';
  if (seconds < 0.01) return `${short(1000 * seconds)} ms`;
  if (seconds < 0.9995) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 10) return `${short(seconds)} s`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} d`;
});

export const lag = seconds => (seconds == null ? 'unknown' : duration(seconds));

export const age = (then, now) => duration(Math.max(0, Math.round((new Date(now) - new Date(then)) / 1000)));

export const bytes = known(value => {
  const units = ['B', 'KiB', 'MiB', 'GiB', 'TiB'];
  const power = Math.min(units.length - 1, Math.floor(Math.log2(Math.max(1, value)) / 10));
  return `${short(value / 1024 ** power)} ${units[power]}`;
});

export const clock = time => new Date(time).toLocaleTimeString('en-GB');
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? '' : 's'}`;
