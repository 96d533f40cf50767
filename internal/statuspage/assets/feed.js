// The feed asks /api/status for what is new, and keeps the history that the plots draw.

const askEvery = 2000, samplesKept = 300;
// The whole history of many routes may take a while on a phone.
const patience = since => (since === 0 ? 30_000 : 5000);
const seriesNames = ['rate', 'lag_seconds', 'latency_p50_seconds', 'latency_p99_seconds'];

export const feed = {
  report: null, // the last answer
  heardAt: null,
  failure: null, // why the last request got no answer
  times: [],
  series: new Map(), // by route, each with a value for each of the times
};

let next = 0;

async function ask(since) {
  const reply = await fetch(`api/status?since=${since}`, {signal: AbortSignal.timeout(patience(since))});
  if (!reply.ok) throw new Error(`The answer was HTTP ${reply.status}.`);
  return reply.json();
}

async function update() {
  let report = await ask(next);
  // Another process has answered, and it numbers its own samples.
  if (feed.report && report.started_at !== feed.report.started_at) {
    report = await ask(0);
    feed.times = [];
    feed.series = new Map();
  }
  const {history} = report, before = feed.series, blank = feed.times.map(() => null);
  feed.series = new Map(Object.entries(history.by_route).map(([route, added]) => [route, Object.fromEntries(
    seriesNames.map(name => [name, (before.get(route)?.[name] ?? blank).concat(added[name]).slice(-samplesKept)]),
  )]));
  feed.times = feed.times.concat(history.times).slice(-samplesKept);
  next = history.next;
  Object.assign(feed, {report, heardAt: Date.now(), failure: null});
}

function explain(error) {
  if (error.name === 'TimeoutError') return 'There was no answer in time.';
  if (error instanceof SyntaxError) return 'Something other than relay answered.';
  return error instanceof TypeError ? 'The connection failed.' : error.message;
}

// follow calls changed after each attempt, for as long as the page is open.
export async function follow(changed) {
  try {
    await update();
  } catch (error) {
    feed.failure = explain(error);
  }
  setTimeout(follow, askEvery, changed);
  changed();
}
