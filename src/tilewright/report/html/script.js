"use strict";
// Sorting, filtering, and links into folded listings. Everything else on the page works without a script.

function sortBy(heading) {
  const numeric = heading.classList.contains("number");
  const last = heading.getAttribute("aria-sort");
  // A column of figures starts with its largest, since that is what one looks for.
  const descending = last ? last === "ascending" : numeric && heading.cellIndex > 0;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");

  const collator = new Intl.Collator("en", { numeric: true });
  const compare = numeric ? (a, b) => a - b : collator.compare;
  const body = heading.closest("table").tBodies[0];
  const entries = Array.from(body.rows, (row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, key: numeric ? cell.dataset.value : cell.textContent };
  });
  entries.sort((a, b) => {
    if (!a.key || !b.key) return !a.key - !b.key; // Empty cells go last in both directions.
    return descending ? compare(b.key, a.key) : compare(a.key, b.key);
  });
  for (const { row } of entries) body.append(row);
}

function filterRows(field) {
  const wanted = field.value.trim().toLowerCase();
  for (const row of field.closest("section").querySelectorAll("tbody tr")) {
    const texts = Array.from(row.querySelectorAll("td:not(.number)"), (cell) => cell.textContent.toLowerCase());
    row.hidden = !texts.some((text) => text.includes(wanted));
  }
}

function reveal(hash) {
  const listing = document.getElementById(hash.slice(1))?.closest("details");
  if (listing) listing.open = true;
  return listing;
}

document.addEventListener("click", ({ target }) => {
  const heading = target.closest("th");
  if (heading) sortBy(heading);
  const link = target.closest("a");
  if (link) reveal(link.getAttribute("href"));
});
document.addEventListener("input", ({ target }) => filterRows(target));
reveal(location.hash)?.scrollIntoView();
