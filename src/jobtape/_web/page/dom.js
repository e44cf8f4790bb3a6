/** Making elements. Strings only ever become text nodes, so no name or output can be markup. */

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]> | string} properties A string is the class.
 * @param {Child[]} children
 */
export function h(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  element.append(...present(children));
  return element;
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {Child[]} children
 */
export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...present(children));
  return element;
}

/**
 * Replaces the children that differ, so that a refresh keeps the selection, and the focus stays on its link or button.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function update(parent, ...children) {
  const nodes = present(children).map((child) => (typeof child === "string" ? new Text(child) : child));
  const focused = parent.contains(document.activeElement) && document.activeElement;
  if (nodes.length !== parent.childNodes.length) parent.replaceChildren(...nodes);
  for (const [index, node] of nodes.entries()) {
    if (!node.isEqualNode(parent.childNodes[index])) parent.childNodes[index].replaceWith(node);
  }
  if (focused && !focused.isConnected) {
    const alike = [...parent.querySelectorAll("a, button, input")].find((one) => identity(one) === identity(focused));
    if (alike instanceof HTMLElement) alike.focus({ preventScroll: true });
  }
}

/**
 * Keys that act wherever the focus is, unless it is in a field.
 * @param {Record<string, () => unknown>} actions
 * @param {AbortSignal} [signal]
 */
export function bindKeys(actions, signal) {
  const onKey = (/** @type {KeyboardEvent} */ event) => {
    const target = event.target instanceof Element ? event.target : document.body;
    if (event.key === "Escape" && target instanceof HTMLInputElement) target.blur();
    const isTaken = target.closest(event.key === " " ? "input, dialog, button, summary" : "input, dialog");
    if (isTaken || event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  };
  document.addEventListener("keydown", onKey, { signal });
}

/**
 * Calls `draw` when an element's width or the theme changes.
 * @param {Element} element
 * @param {() => void} draw
 * @param {AbortSignal} signal
 */
export function redrawOnChange(element, draw, signal) {
  let width = element.clientWidth;
  const observer = new ResizeObserver(() => {
    if (width !== element.clientWidth) requestAnimationFrame(draw);
    width = element.clientWidth;
  });
  observer.observe(element);
  signal.addEventListener("abort", () => observer.disconnect());
  addEventListener("themechange", draw, { signal });
}

/** @param {Child[]} children */
function present(children) {
  return /** @type {(Node | string)[]} */ (children.filter(Boolean));
}

/** @param {Element} control */
function identity(control) {
  return control.getAttribute("href") ?? control.getAttribute("name") ?? control.textContent;
}
