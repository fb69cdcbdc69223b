// Buttons that change something. Only an admin sees them, and each asks to confirm.

import { call, isAdmin, reload } from "./api.js";
import { h, render } from "./dom.js";
import { callout, prose } from "./parts.js";

const dialog = document.querySelector("dialog");

/**
 * A button that asks `question`, and then sends `request`: the arguments of `call`.
 * `then` gets the answer. A refusal is shown in the dialog.
 */
export const action = (label, plan) =>
  isAdmin() &&
  h("button", { key: label, class: plan.style, onclick: () => ask(label, plan) }, label);

export function ask(label, { question, effect, request, style, then }) {
  const mine = {};
  dialog.asking = mine;

  function draw({ busy, error }) {
    if (dialog.asking !== mine) return;
    const yes = { class: style === "danger" ? "danger" : null, disabled: busy, onclick: act };
    render(dialog, [
      h("h2", { id: "question" }, question),
      h("p", prose(effect)),
      h("div", { role: "alert" }, error && callout("bad", "This did not work", error.message)),
      h(
        "div.actions",
        h("button", { autofocus: true, onclick: () => dialog.close() }, "Not now"),
        h("button.primary", yes, label),
      ),
    ]);
  }

  async function act() {
    draw({ busy: true });
    try {
      const answer = await call(...request);
      if (dialog.asking === mine) dialog.close();
      then?.(answer);
    } catch (error) {
      draw({ error });
    }
    reload();
  }

  draw({});
  dialog.showModal();
}
