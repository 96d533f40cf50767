// Each pipeline, drawn from its source through the breakers to its sinks.
import {h} from './dom.js';
import * as format from './format.js';
import {badge, breaker, label, linkTo, toneOf} from './parts.js';
import {sparkline} from './plot.js';

const cylinder = 'M4,6c0,-4 16,-4 16,0s-16,4 -16,0v12c0,4 16,4 16,0V6M4,12c0,4 16,4 16,0';

function sinkView(route, feed, selected) {
  const tone = toneOf(route), led = route.state !== 'standby';
  return h(`li.${tone}`, {'data-key': route.route},
    h('div.wire', breaker(route.breaker)),
    h('a.node.sink', {href: linkTo(route), 'aria-current': route === selected && 'true'},
      h('div.heading', h('b', route.route.slice(route.pipeline.length + 1)), badge(route)),
      h('small', label(route.sink)),
      h('div.figures', led ? [
        sparkline(feed.times, feed.series.get(route.route)?.rate ?? [], tone),
        h('span', h('b', format.rate(route.rate))),
        h('span', 'lag ', h('b', format.lag(route.lag_seconds))),
      ] : h('span', 'led by ', h('bdi', route.leader ?? 'another instance')))));
}

export function pipelinesView(feed, routes, selected) {
  const drawn = feed.report.pipelines.map(pipeline => {
    const own = routes.filter(route => route.pipeline === pipeline.name);
    return own.length > 0 && h('article.pipeline', {'data-key': pipeline.name},
      h('div.node.source',
        h('div.heading', h('svg', {viewBox: '0 0 24 24', 'aria-hidden': 'true'}, h('path', {d: cylinder})), h('h3', pipeline.name)),
        h('small', pipeline.source.type), h('small', pipeline.source.name)),
      h('ul', own.map(route => sinkView(route, feed, selected))));
  });
  return routes.length > 0 ? drawn : h('p.empty', 'No route matches.');
}
