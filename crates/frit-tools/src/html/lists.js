// The fusions and the kernels, as groups that are filled when they are opened.

function fold(heading, aside, contents, open = false) {
  const element = html("details", {}, html("summary", {}, heading, html("span", { class: "number muted" }, aside)));
  const load = () => element.children.length === 1 && fill(element, {}, [contents()]);
  element.addEventListener("toggle", load);
  if (open) Object.assign(load(), { open });
  return element;
}

/** A view that is built afresh for each search. Each section is a title, a note and its groups. */
function listView(sections) {
  return {
    element: html("div", { class: "scroll list", tabindex: 0 }),
    update(cause) {
      if (cause !== "view" && cause !== "search") return;
      const none = () => html("p", {}, state.words.length ? "None matches." : "There are none.");
      const section = ([title, note, groups]) => [
        html("h2", {}, title),
        html("p", {}, note),
        groups.length ? groups : none(),
      ];
      show(this.element, sections().map(section));
      this.element.querySelector("[data-wanted]")?.scrollIntoView();
    },
  };
}

function fusionGroups(taken) {
  const saving = (fusions) => {
    const seconds = sum(fusions, (fusion) => fusion.saved_ms) / 1e3;
    return `${taken ? "" : "would "}${seconds < 0 ? "cost" : "save"}${taken ? "s" : ""} ${time(Math.abs(seconds))}`;
  };
  const row = (fusion) => [
    html("span", { class: "clip mono" }, shorten(fusion.nodes.join(", "), 300)),
    fusion.steps.slice(0, 2).map(stepLink),
    html("span", { class: "number muted" }, saving([fusion])),
  ];
  const shown = run.fusions.filter((fusion) => fusion.taken === taken && matches(fusion));
  const groups = groupBy(shown, (fusion) => [fusion.kind, fusion.action, fusion.reason].join("\n"));
  groups.sort((a, b) => sum(b, (fusion) => fusion.saved_ms) - sum(a, (fusion) => fusion.saved_ms));
  return groups.map((group, at) => {
    const [{ kind, action, reason }] = group;
    const heading = html("span", {}, html("b", {}, action), reason && `: declined, as ${reason}`);
    const aside = `${kind} · ${count(group.length)} × · ${saving(group)}`;
    return fold(heading, aside, () => longList(group, row, 12), !taken && at === 0);
  });
}

state.views.Fusions = listView(() => [
  [
    "Declined",
    "What each would save is the compiler's estimate for a nominal machine, at this run's sizes.",
    fusionGroups(false),
  ],
  ["Taken", "These are in the program.", fusionGroups(true)],
]);

function highlight(source) {
  const KEYWORDS = "break|const|continue|else|extern|fn|for|if|let|loop|return|struct|var|void|while|__\\w+__|@\\w+";
  const pattern = new RegExp(`(//.*)|(?<!\\w)(${KEYWORDS})\\b|\\b(\\d[\\w.]*)`);
  const KINDS = [null, "muted", "keyword", "literal"];
  const piece = (text, at) => (text && at % 4 ? html("span", { class: KINDS[at % 4] }, text) : text);
  return html("pre", { tabindex: 0 }, source.split(pattern).map(piece));
}

const lines = (source) => plural(source.trimEnd().split("\n").length, "line");
const spent = (group) => sum(group, (step) => step.seconds ?? 0);
const usage = (group) => plural(group.length, "step") + (spent(group) ? ` · ${time(spent(group))}` : "");
const kernelHeading = (step) =>
  html(
    "span",
    { class: "clip" },
    dot(step),
    html("b", {}, step.title),
    " ",
    html("span", { class: "muted" }, step.kernel),
  );

function generatedKernels() {
  const kernels = run.sources.map(({ source }) => ({ source, users: [] }));
  for (const step of steps) for (const source of new Set(step.sources)) kernels[source].users.push(step);
  const shown = kernels.filter(({ source, users }) => users.some(matches) || matches({ text: source.toLowerCase() }));
  return shown
    .sort((a, b) => spent(b.users) - spent(a.users))
    .map(({ source, users }) => {
      const isWanted = users.includes(state.step);
      const contents = () => [longList(users, (step) => [stepLink(step), time(step.seconds)], 3), highlight(source)];
      const element = fold(kernelHeading(users[0]), `${lines(source)} · ${usage(users)}`, contents, isWanted);
      return fill(element, { "data-wanted": isWanted ? "" : null }, []);
    });
}

function hostKernels() {
  const shown = steps.filter((step) => step.engine === "kernel" && matches(step));
  const groups = groupBy(shown, (step) => `${step.operation}\n${step.kernel}`).sort((a, b) => spent(b) - spent(a));
  const contents = (group) => () => [
    html("pre", { style: "white-space: pre-wrap" }, group[0].operation),
    longList(group, (step) => [stepLink(step), time(step.seconds)], 6),
  ];
  return groups.map((group) => fold(kernelHeading(group[0]), usage(group), contents(group)));
}

state.views.Kernels = listView(() => {
  if (run.sources.length)
    return [["Generated kernels", "The code that this run launched, the slowest first.", generatedKernels()]];
  const note = `The algorithms that this run chose, each with the expression that is fused into it.
    frit explain --kernels cuda prints the code that a GPU would get.`;
  return [["Kernels", note, hostKernels()]];
});
