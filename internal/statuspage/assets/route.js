// All that is known of one route.
import {h} from './dom.js';
import * as format from './format.js';
import {badge, breaker, command, label, placeholderNote} from './parts.js';
import {linear, logarithmic, plot} from './plot.js';

function problemView(problem, route) {
  // The leader lists the parked events below, each with its reason.
  const listed = problem.kind === 'parked' && route.parking.oldest.length > 0;
  return h(`div.problem.${problem.severity}`, {'data-key': problem.kind},
    h('h3', problem.title),
    h('p', problem.advice),
    !listed && problem.reason && h('pre.reason', problem.reason),
    h('ul.steps', problem.commands.map(({run, does}) => h('li', {'data-key': run}, command(run), h('span', does)))));
}

function plots(route, feed, pointer) {
  const series = feed.series.get(route.route) ?? {}, shared = {times: feed.times, pointer};
  const line = (key, tone, name) => ({values: series[key] ?? [], latest: key in route ? route[key] : series[key]?.at(-1), tone, name});
  return h('div.plots',
    plot({...shared, title: 'Rate', format: format.rate, scale: linear, lines: [line('rate', 'blue')]}),
    plot({...shared, title: 'Lag', format: format.duration, scale: linear, lines: [line('lag_seconds', 'orange')]}),
    plot({...shared, title: 'Latency', format: format.duration, scale: logarithmic, lines: [line('latency_p99_seconds', 'violet', 'p99'), line('latency_p50_seconds', 'teal', 'p50')]}));
}

function meter(name, share, text, tone = share >= 0.9 ? 'warning' : 'blue') {
  return h(`li.meter.${tone}`, h('bdi', name), h('span', text), h('progress', {value: Math.min(1, share), 'aria-label': name}));
}

const fact = (name, ...value) => h('li.fact', h('span', name), h('span', value));

const sourceFacts = [
  ['relay_wal_retained_bytes', 'WAL held', format.bytes],
  ['relay_wal_headroom_bytes', 'WAL headroom', format.bytes],
  ['relay_stream_time_left_seconds', 'Stream time left', format.duration],
  ['relay_stream_shards', 'Shards', format.count],
];

function bulkheadView(route) {
  const b = route.bulkhead, source = route.source_metrics ?? {};
  const position = route.state === 'paused' ? 'forced open' : route.breaker.replace('_', ' ');
  const lowered = b.in_flight_limit < b.in_flight_ceiling ? `, lowered from ${b.in_flight_ceiling}` : '';
  return h('section.bulkhead', h('h3', 'Bulkhead'), h('ul',
    meter('Calls', b.in_flight / Math.max(1, b.in_flight_limit), `${b.in_flight} of ${b.in_flight_limit}${lowered}`),
    meter('Buffer', b.buffer_bytes / b.buffer_limit_bytes, `${format.bytes(b.buffer_bytes)} of ${format.bytes(b.buffer_limit_bytes)}`),
    b.rate_limit && meter('Rate', route.rate / b.rate_limit, `${format.rate(route.rate)} of ${format.rate(b.rate_limit)}`),
    fact('Breaker', h(`span.position.${route.breaker === 'closed' ? 'ok' : route.state === 'paused' ? 'warning' : 'critical'}`, breaker(route.breaker), position)),
    fact('Waiting for a call', format.plural(b.waiting_events, 'event')),
    fact('Deferred', format.plural(route.deferred, 'event'), route.deferred > 0 && ` · ${format.bytes(route.deferred_bytes)}`),
    fact('Delivered by this instance', format.plural(route.delivered, 'event')),
    sourceFacts.map(([metric, name, shown]) => metric in source && fact(name, shown(source[metric]))),
    Object.entries(route.pin_retained_bytes ?? {}).map(([name, held]) => fact(`WAL held by ${name}`, format.bytes(held)))));
}

function hotView(route, hotBy) {
  const heaviest = route.hot_aggregates?.[hotBy] ?? [];
  return h('section.hot',
    h('div.heading', h('h3', 'Hot aggregates'), h('div.tabs', ['calls', 'retries', 'buffer'].map(by =>
      h('button', {type: 'button', 'data-hot': by, 'aria-pressed': String(by === hotBy)}, by)))),
    heaviest.length === 0 ? h('p.empty', 'None lately.') :
      h('ul', heaviest.map(hot => meter(`${hot.aggregate_type} ${hot.aggregate_id}`, hot.share, format.percent(hot.share), 'violet'))));
}

function parkedView({parking}, now) {
  const unlisted = parking.aggregates - parking.oldest.length;
  return parking.events > 0 && h('section.parked', {'data-key': 'parked'},
    h('div.heading', h('h3', 'Parked events'), h('small', `${format.count(parking.events)} of at most ${format.count(parking.max_events)}`)),
    h('ul', parking.oldest.map(each => h('li',
      h('div.heading', h('bdi', `${each.aggregate_type} ${each.aggregate_id}`), h('small', `${format.plural(each.events, 'event')} · ${format.age(each.parked_at, now)} ago`)),
      each.id && h('small', h('bdi', each.event_type), ' ', h('bdi', each.id)),
      h('pre.reason', each.reason || 'Waiting for the next retry.')))),
    unlisted > 0 && h('p.empty', `and ${format.plural(unlisted, 'more aggregate')}, which the “parked list” command shows`));
}

function standbyView(route, program) {
  return h('div.problem.idle',
    h('h3', 'Standing by'),
    h('p', h('bdi', route.leader ?? 'Another instance'), ' leads this route. This page shows the problems that it reports, and its own page has the figures. This instance takes over if that one stops.'),
    h('ul.steps', h('li', command(`${program} status ${route.route}`), h('span', 'Shows the route, whoever leads it.'))));
}

const back = () => h('a.back', {href: '#'}, '← All pipelines');

// noRouteView is for a link to an unknown route or, without a name, for a filter that matches nothing.
export function noRouteView(name) {
  if (!name) return h('p.empty', 'No route matches the filter.');
  return h('div.unknown', back(),
    h('h2', 'This instance has no route named “', h('bdi', name), '”'),
    h('p.empty', 'The link may be mistyped, or the route may have been renamed or removed. Pick a route from the pipelines.'));
}

export function routeView(route, feed, {pointer, hotBy}) {
  const {source} = feed.report.pipelines.find(pipeline => pipeline.name === route.pipeline);
  const standby = route.state === 'standby';
  return h('div', {'data-key': route.route},
    back(),
    h('div.title', h('div.heading', h('h2', route.route), badge(route)), h('small', `${label(source)} → ${label(route.sink)}`)),
    h('div.problems', route.problems.map(problem => problemView(problem, route))),
    standby && standbyView(route, feed.report.program),
    (standby || route.problems.length > 0) && placeholderNote(feed.report),
    !standby && [
      parkedView(route, feed.report.time),
      plots(route, feed, pointer),
      h('div.panels', bulkheadView(route), hotView(route, hotBy)),
    ]);
}
