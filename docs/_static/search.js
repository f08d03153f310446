// A search result quotes its page as plain text, in which a formula would be raw TeX.
document.addEventListener("DOMContentLoaded", () => {
  if (typeof Search === "undefined") return;
  const htmlToText = Search.htmlToText;
  Search.htmlToText = (html, anchor) => {
    const page = new DOMParser().parseFromString(html, "text/html");
    for (const links of page.querySelectorAll("p.derives, div.notebook")) links.remove();
    for (const formula of page.querySelectorAll(".math")) {
      const plain = formula.textContent.match(/^\\\(([^\\_^{]*)\\\)$/);
      formula.replaceWith(plain ? plain[1] : "…");
    }
    return htmlToText(page.documentElement.outerHTML, anchor);
  };
});
