// The heading, the tabs, the search and the keys.

const VIEWS = Object.keys(state.views);
const openView = (view) => change("view", { view });

function showHeading() {
  document.title = `${run.title} · Frit`;
  show(byId("title"), run.title);
  const threads = run.threads && plural(run.threads, "thread");
  const inputs = run.inputs.slice(0, 20).map(([name, type]) => `${shorten(name, 100)}: ${type}`);
  const settings = [`${run.device} (${run.hardware})`, threads, run.precision, ...inputs].filter(Boolean).join(" · ");
  fill(byId("settings"), { title: `${settings} · Frit ${run.version}` }, [settings]);
  const fallbacks = steps.filter((step) => step.engine === "fallback").length;
  const findFallbacks = () => (search("fallback"), openView("Steps"));
  const totals = [
    totalSeconds > 0 && ["all steps", time(totalSeconds)],
    totalSeconds > 0 && ["of the limit", percent(sum(timed, atLimit) / totalSeconds)],
    ["nodes → kernels", `${count(run.nodes)} → ${count(run.kernels)}`],
    ["arena", size(run.arenaBytes)],
    ["weights", size(run.weightBytes)],
    roofline && [
      "fallbacks",
      fallbacks
        ? html("button", { class: "link", onclick: findFallbacks }, html("span", { class: "bad" }, count(fallbacks)))
        : "0",
    ],
  ];
  show(
    byId("totals"),
    totals.filter(Boolean).map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))),
  );
}

function addViews() {
  for (const [name, view] of Object.entries(state.views)) {
    const onkeydown = ({ key }) => {
      const turn = { ArrowLeft: VIEWS.length - 1, ArrowRight: 1 }[key];
      if (!turn) return;
      openView(VIEWS[(VIEWS.indexOf(name) + turn) % VIEWS.length]);
      state.views[state.view].tab.focus();
    };
    view.tab = html(
      "button",
      { role: "tab", id: `tab-${name}`, "aria-controls": `view-${name}`, onclick: () => openView(name), onkeydown },
      name,
    );
    view.panel = html(
      "section",
      { role: "tabpanel", id: `view-${name}`, "aria-labelledby": `tab-${name}` },
      view.element,
    );
    byId("tabs").append(view.tab);
    document.querySelector("main").append(view.panel);
  }
}

function refresh(cause) {
  for (const [name, { tab, panel }] of Object.entries(state.views)) {
    panel.hidden = name !== state.view;
    fill(tab, { "aria-selected": !panel.hidden, tabindex: panel.hidden ? -1 : 0 }, []);
  }
  if (cause === "search")
    show(
      byId("found"),
      state.words.length > 0 && `${count(steps.filter(matches).length)} of ${plural(steps.length, "step")}`,
    );
  if (cause === "step") showDetails();
  if (cause === "view") tip();
  state.views[state.view].update(cause);
  timeline();
}

/** Moves the selection through the steps that match, in the order in which the view has them. */
function walk(distance, wraps = false) {
  const order = state.views[state.view].order?.() ?? steps.filter(matches);
  const at = order.indexOf(state.step);
  if (at < 0 && Number.isFinite(distance))
    return select(order.find((step) => step.index > state.step.index) ?? order[0]);
  select(order[wraps ? (at + distance + order.length) % order.length : clamp(at + distance, 0, order.length - 1)]);
}

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  if (state.view) change("look");
}

const toggleTheme = () => setTheme(document.documentElement.dataset.theme !== "dark");
const focusView = () => state.views[state.view].panel.querySelector("[tabindex]").focus();
const zoomView = (factor) => () => state.views[state.view].zoom?.(factor);

const KEYS = {
  ...Object.fromEntries(VIEWS.map((name, at) => [at + 1, () => (openView(name), focusView())])),
  j: () => walk(1),
  k: () => walk(-1),
  h: () => state.step && select(feedersOf(state.step).at(-1)),
  l: () => state.step && select(readersOf(state.step)[0]),
  t: toggleTheme,
  Home: () => walk(-Infinity),
  End: () => walk(Infinity),
  Escape: () => search(""),
  "/": () => (byId("search").focus(), byId("search").select()),
  "?": () => byId("keys").showModal(),
  "+": zoomView(1.5),
  "=": zoomView(1.5),
  "-": zoomView(1 / 1.5),
};
/** These scroll as usual, except in a view of steps that has the focus. */
const ARROWS = {
  ArrowDown: KEYS.j,
  ArrowUp: KEYS.k,
  ArrowLeft: KEYS.h,
  ArrowRight: KEYS.l,
  PageDown: () => walk(20),
  PageUp: () => walk(-20),
};

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || byId("keys").open) return;
  const inSearch = {
    Enter: () => walk(event.shiftKey ? -1 : 1, true),
    Escape: () => (search(""), focusView()),
    ArrowDown: focusView,
  };
  const keys =
    event.target === byId("search") ? inSearch : { ...KEYS, ...(event.target.closest("[data-walks]") && ARROWS) };
  if (!Object.hasOwn(keys, event.key)) return;
  event.preventDefault();
  keys[event.key]();
});

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
setTheme(prefersDark.matches);
prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
byId("theme").addEventListener("click", toggleTheme);
byId("show-keys").addEventListener("click", KEYS["?"]);
byId("search").addEventListener("input", ({ target }) => search(target.value));
addEventListener("resize", () => change("look"));

showHeading();
addViews();
showDetails();
state.listeners.push(refresh);
openView(VIEWS[0]);
