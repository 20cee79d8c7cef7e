// The lowest contrast, as WCAG defines it, between any text on the page and what lies behind it.
() => {
  function luminance(colour) {
    const [red, green, blue] = colour.match(/[\d.]+/g).map(value => value / 255)
      .map(value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  }
  function background(element) {
    const colour = getComputedStyle(element).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? background(element.parentElement) : colour;
  }
  const hasText = element => [...element.childNodes].some(node => node.data?.trim());
  const texts = [...document.body.querySelectorAll("*")].filter(it => hasText(it) && it.checkVisibility());
  return Math.min(21, ...texts.map(element => {
    const both = [getComputedStyle(element).color, background(element)].map(colour => luminance(colour) + 0.05);
    return Math.max(...both) / Math.min(...both);
  }));
}
