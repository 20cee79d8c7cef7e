// Numbers and times as people read them.

export const count = number => number.toLocaleString("en");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const rate = number => number.toLocaleString("en", {maximumSignificantDigits: 3});
export const megabytes = bytes => `${count(Math.round(bytes / 1e6))} MB`;

/** Only none is 0%, and only all is 100%. */
export function percent(part, total) {
  const rounded = total ? Math.round(100 * part / total) : 0;
  if (rounded === 0 && part > 0) return "<1%";
  return rounded === 100 && part < total ? ">99%" : `${rounded}%`;
}

export function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 10) return `${Number(seconds.toFixed(1))} s`;
  if (seconds < 90) return `${Math.round(seconds)} s`;
  return minutes < 90 ? `${minutes} min` : `${count(Math.floor(minutes / 60))} h ${minutes % 60} min`;
}

export function clock(epochS, timeStyle = "short") {
  return new Date(1000 * epochS).toLocaleTimeString("en-GB", {timeStyle});
}

/** With the day, unless that is today. */
export function moment(epochS, timeStyle = "short") {
  const date = new Date(1000 * epochS);
  const day = date.toLocaleDateString("en-GB", {day: "numeric", month: "short"});
  return `${date.toDateString() === new Date().toDateString() ? "" : `${day} `}${clock(epochS, timeStyle)}`;
}
