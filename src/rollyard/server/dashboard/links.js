// Every view is a link: `#/kind/name?parameters`.

export function queryOf(parameters) {
  const given = Object.entries(parameters).filter(([, value]) => (value ?? "") !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export function link(kind = "", name = "", parameters = {}) {
  return `#/${kind}${name && `/${encodeURIComponent(name)}`}${queryOf(parameters)}`;
}

export const currentView = () => viewOf(location.hash);

export function viewOf(address) {
  const [, kind, name, query] = address.match(/^#?\/?([^/?]*)\/?([^?]*)\??(.*)$/);
  // Unlike decodeURIComponent, this does not throw on a mangled link.
  const decoded = new URLSearchParams(`name=${name}`).get("name");
  return { kind, name: decoded, parameters: Object.fromEntries(new URLSearchParams(query)) };
}

/** This view with some parameters changed. Null removes one. */
export function linkWith(changes) {
  const { kind, name, parameters } = currentView();
  return link(kind, name, { ...parameters, ...changes });
}
