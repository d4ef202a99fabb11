/** Keep one string in browser storage. If the browser blocks storage, the string lasts until a reload. */
export function memory(storage, name) {
  const attempt = (use) => {
    try {
      return use(window[storage]);
    } catch {
      return null;
    }
  };
  let value = "";
  return {
    // Read each time: a page that the Back button restores must not use what a later one has removed.
    get: () => attempt((store) => store.getItem(name) ?? "") ?? value,
    set(text) {
      value = text;
      attempt((store) => (text ? store.setItem(name, text) : store.removeItem(name)));
    },
  };
}
