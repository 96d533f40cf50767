// Joins the feed and the reader's choices to the views.
import {readAddress, writeAddress} from './address.js';
import {show} from './dom.js';
import {feed, follow} from './feed.js';
import {connectionView, instanceView, overviewView, verdictOf} from './overview.js';
import {byUrgency, label, statesOf} from './parts.js';
import {pipelinesView} from './pipelines.js';
import {noRouteView, routeView} from './route.js';

const element = id => document.getElementById(id);
const choices = {pointer: null, hotBy: 'calls', allProblems: false, ...readAddress()};

const isPicked = route => route.route === choices.picked;

function matches(route) {
  const wanted = choices.text.trim().toLowerCase();
  return (route.problems.length > 0 || !choices.troubled) &&
    [route.route, label(route.sink), ...statesOf(route)].some(text => text.toLowerCase().includes(wanted));
}

// The route in the pane is always one of these. A picked route stays listed when its state changes.
const listed = () => feed.report.routes.filter(route => isPicked(route) || matches(route));

// Until a route is picked, the worst is shown. It stays until another is worse, and for as long as the focus is in its pane.
let followed;
function selected() {
  const routes = listed();
  if (choices.picked) return routes.find(isPicked);
  const same = routes.filter(route => route.route === followed?.route);
  followed = (element('route').contains(document.activeElement) && same[0]) || byUrgency([...same, ...routes])[0];
  return followed;
}

function renderRoute(route = selected()) {
  show(element('route'), route ? routeView(route, feed, choices) : noRouteView(choices.picked));
}

function render() {
  if (!feed.report && !feed.failure) return;
  element('loading').hidden = true;
  document.body.classList.toggle('offline', feed.failure != null);
  document.title = `${feed.failure ? 'Cannot reach relay' : verdictOf(feed.report).title} · relay`;
  show(element('instance'), instanceView(feed));
  show(element('connection'), connectionView(feed));
  if (!feed.report) return;
  document.querySelector('main').hidden = false;
  document.body.classList.toggle('picked', choices.picked !== '');
  document.body.classList.toggle('many', feed.report.routes.length > 8);
  const focused = document.activeElement?.closest('.attention li')?.dataset.key, route = selected();
  show(element('overview'), overviewView(feed, choices.allProblems, focused));
  show(element('pipelines'), pipelinesView(feed, listed(), route));
  renderRoute(route);
}

function followAddress() {
  Object.assign(choices, readAddress());
  element('filter').value = choices.text;
  element('troubled').checked = choices.troubled;
  render();
}

function changeFilter() {
  Object.assign(choices, {text: element('filter').value, troubled: element('troubled').checked});
  if (!feed.report.routes.some(route => isPicked(route) && matches(route))) choices.picked = '';
  render();
  writeAddress(choices);
}

// A page that is not served from localhost or by HTTPS has no clipboard, but may still copy a selection.
async function copy(button) {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);
  const copied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false) || document.execCommand('copy');
  button.textContent = copied ? 'Copied' : 'Selected';
}

function point(event) {
  const box = event.type === 'pointermove' && event.target.closest('.canvas')?.getBoundingClientRect();
  const pointer = box ? (event.clientX - box.left) / box.width : null;
  if (pointer !== choices.pointer) {
    choices.pointer = pointer;
    renderRoute();
  }
}

document.addEventListener('click', ({target}) => {
  if (target.matches('.command button')) {
    copy(target);
  } else if (target.matches('.more button')) {
    choices.allProblems = !choices.allProblems;
    render();
  } else if (target.dataset.hot) {
    choices.hotBy = target.dataset.hot;
    renderRoute();
  }
});
element('route').addEventListener('pointermove', point);
element('route').addEventListener('pointerleave', point);
element('map').addEventListener('input', changeFilter);
addEventListener('popstate', followAddress);
addEventListener('hashchange', () => {
  followAddress();
  element('route').scrollTop = 0;
  // On a narrow screen the route takes the place of the pipelines.
  if (element('map').offsetParent === null) scrollTo(0, 0);
});
followAddress();
follow(render);
