// Strings become text nodes, so no name from a model or a file is ever read as markup.
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}
