// What more than one view shows.
import {h} from './dom.js';

export const linkTo = route => `#${encodeURI(route.route)}`;

// toneOf is one of critical, warning, idle and ok, which is also their order of urgency.
export const toneOf = route => route.problems[0]?.severity ?? (route.state === 'running' ? 'ok' : 'idle');

export function byUrgency(routes) {
  const rank = route => ['critical', 'warning', 'ok', 'idle'].indexOf(toneOf(route));
  return routes.toSorted((a, b) => rank(a) - rank(b));
}

const words = {
  breaker_open: 'breaker open', retrying: 'retrying', lagging: 'lagging', parked: 'parked', paused: 'paused',
  wal_headroom: 'slot at risk', stream_expiring: 'expiring', writes_blocked: 'writes fail',
  halted: 'halted', gap: 'halted', reconnecting: 'reconnecting', starting: 'starting', state_unreadable: 'unknown', state_unstored: 'not stored',
  stalled: 'stalled', throttled: 'throttled', source_silent: 'not reading', destination_failing: 'failing', target_failing: 'target failing',
  deferred: 'deferred', deferred_full: 'not reading', dead_letters: 'dead letters', expired: 'expired', late: 'late',
};

function shownState(route) {
  const halted = route.state === 'halted' || route.state === 'reconnecting';
  return (!halted && words[route.problems[0]?.kind]) || route.state;
}

// statesOf has the word on the route's badge, and the words for its other problems.
export const statesOf = route => [shownState(route), ...route.problems.flatMap(problem => words[problem.kind] ?? [])];

export const badge = route => h(`span.badge.${toneOf(route)}`, shownState(route));

export const label = ({type, name}) => (name ? `${type} · ${name}` : type);

export const command = run => h('div.command', {'data-key': run}, h('code', run), h('button', {type: 'button', 'aria-label': `Copy ${run}`}, 'Copy'));

// placeholderNote belongs in every view that shows a command.
export const placeholderNote = report => report?.placeholders && h('p.placeholders',
  report.placeholders.map(({name, means}) => ['Replace ', h('code', name), ` with ${means}. `]));

// breaker draws a switch.
export function breaker(state) {
  const blade = {closed: 'M6,10H22', half_open: 'M6,10L21.5,6', open: 'M6,10L19,1'}[state];
  return h('svg.switch', {viewBox: '0 0 28 20', role: 'img', 'aria-label': `breaker ${state.replace('_', ' ')}`},
    h('path', {d: `M0,10H6${blade}M22,10H28`}), h('circle', {cx: 6, cy: 10, r: 2.5}), h('circle', {cx: 22, cy: 10, r: 2.5}));
}
