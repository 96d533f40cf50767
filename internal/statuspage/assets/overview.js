// The top of the page: whether all is well, and if not, what to run.
import {h} from './dom.js';
import * as format from './format.js';
import {command, linkTo, placeholderNote} from './parts.js';

const problemsShown = 4;

export function instanceView({report, failure}) {
  return [
    report && h('span.about', h('bdi', report.instance), h('span', report.version), !failure && h('span', `up ${format.age(report.started_at, report.time)}`)),
    h(`span.badge.${failure ? 'critical' : 'ok'}`, failure ? 'offline' : 'live'),
  ];
}

export function connectionView({report, failure, heardAt}) {
  return failure && h('div.notice.critical',
    h('div', h('strong', 'Cannot reach relay'), h('p', failure, heardAt && ` What is below is from ${format.clock(heardAt)}.`,
      ' This page keeps trying. This command works with no instance running.')),
    command(`${report?.program ?? 'relay'} status`),
    placeholderNote(report));
}

const problemsOf = report => [
  ...report.problems.map(problem => ({problem})),
  ...report.routes.flatMap(route => route.problems.map(problem => ({problem, route}))),
].sort((a, b) => (b.problem.severity === 'critical') - (a.problem.severity === 'critical'));

export function verdictOf(report) {
  const {routes} = report, tone = problemsOf(report)[0]?.problem.severity;
  const troubled = routes.filter(route => route.problems.length > 0).length;
  const within = state => routes.filter(route => route.state === state).length;
  const running = within('running'), standby = within('standby');
  const elsewhere = standby > 0 && `${format.plural(standby, 'route')} led by another instance, whose page has the figures.`;
  if (standby === routes.length && troubled === 0) {
    return {tone: tone ?? 'idle', title: 'This instance is a standby', detail: 'The leader reports no problem, and its page has the figures. This instance takes over if the leader stops.'};
  }
  if (troubled > 0) {
    const title = `${troubled} of ${format.plural(routes.length, 'route')} ${troubled === 1 ? 'needs' : 'need'} attention`;
    return {tone, title, detail: elsewhere || (troubled < routes.length && 'The others are not held up.')};
  }
  if (tone) return {tone, title: 'This instance needs attention', detail: elsewhere};
  if (running + standby < routes.length) return {tone: 'idle', title: `${running} of ${format.plural(routes.length, 'route')} running`, detail: elsewhere};
  if (standby > 0) return {tone: 'ok', title: 'Every route led here is healthy', detail: elsewhere};
  return {tone: 'ok', title: 'Every route is healthy', detail: `${format.plural(routes.length, 'route')} in ${format.plural(report.pipelines.length, 'pipeline')}.`};
}

function totals({routes, in_flight, in_flight_limit}) {
  const over = (pick, join) => {
    const values = routes.filter(route => route.state !== 'standby').map(pick).filter(value => value != null);
    return values.length > 0 ? values.reduce((a, b) => join(a, b)) : null;
  };
  // The worst lag is unknown if that of any route is.
  const lagKnown = routes.every(route => route.state === 'standby' || route.lag_seconds != null);
  const sum = (a, b) => a + b, total = (name, ...value) => h('div', h('dt', name), h('dd', value));
  return h('dl.totals',
    total('Delivering', format.rate(over(route => route.rate, sum))),
    total('Worst lag', lagKnown ? format.duration(over(route => route.lag_seconds, Math.max)) : format.lag(null)),
    total('Parked', format.count(over(route => route.parked, sum))),
    over(route => route.deferred, sum) > 0 && total('Deferred', format.count(over(route => route.deferred, sum))),
    total('Open calls', format.count(in_flight), h('small', ` / ${format.count(in_flight_limit)}`)));
}

const marks = {ok: 'M7,12.5l3.5,3.5L17,9', idle: 'M9.5,8v8M14.5,8v8', warning: 'M12,7v6M12,17v0', critical: 'M12,7v6M12,17v0'};

const keyOf = ({problem, route}) => `${route?.route ?? ''} ${problem.kind}`;

// The problem whose key is focused stays in the list when worse ones appear.
function problemsView(problems, all, focused) {
  const shown = problems.filter((each, i) => all || i < problemsShown || keyOf(each) === focused), hidden = problems.length - shown.length;
  return h('ul.attention',
    shown.map(({problem, route}) => h(`li.${problem.severity}`, {'data-key': keyOf({problem, route})},
      route ? h('a', {href: linkTo(route)}, h('b', route.route), h('span', problem.title)) : h('div', h('b', problem.title), h('span', problem.advice)),
      command(problem.commands[0].run))),
    (all ? problems.length > problemsShown : hidden > 0) &&
      h('li.more', h('button', {type: 'button', 'aria-expanded': String(all)}, all ? 'Show fewer' : `and ${hidden} more`)));
}

export function overviewView({report, failure}, allProblems, focused) {
  const {tone, title, detail} = verdictOf(report), problems = problemsOf(report);
  const standby = tone === 'idle' && report.routes.some(route => route.state === 'standby');
  return [
    h('div.summary',
      h(`div.verdict.${tone}`, h('svg', {viewBox: '0 0 24 24', 'aria-hidden': 'true'}, h('path', {d: marks[tone]})), h('div', h('h1', failure && 'Last seen: ', title), h('p', detail))),
      totals(report)),
    problems.length > 0 && problemsView(problems, allProblems, focused),
    standby && h('ul.attention', h('li.idle', h('div', h('b', 'Every route'), h('span', 'Its leader, state and lag')), command(`${report.program} status`))),
    (problems.length > 0 || standby) && placeholderNote(report),
  ];
}
