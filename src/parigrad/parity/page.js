// Filters a report's kernels, and opens the one that a link names.
const kernels = [...document.querySelectorAll(".kernel")];
const search = document.getElementById("search");
const onlyFaults = document.getElementById("only-faults");

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  for (const kernel of kernels) {
    const text = [...kernel.firstChild.children].map((cell) => cell.textContent).join(" ").toLowerCase();
    const isWanted = !onlyFaults.checked || kernel.classList.contains("faulty");
    kernel.hidden = !isWanted || !words.every((word) => text.includes(word));
  }
  const shown = kernels.filter((kernel) => !kernel.hidden).length;
  document.getElementById("shown").textContent = `${shown} of ${kernels.length}`;
}

function fillInSource(kernel) {
  const code = kernel.querySelector("[data-like]");
  if (code) code.textContent = document.querySelector(`#${code.dataset.like} .code`).textContent;
}

function reveal(hash) {
  const kernel = document.getElementById(hash.slice(1));
  if (!kernels.includes(kernel)) return;
  kernel.hidden = false;
  kernel.open = true;
  fillInSource(kernel);
  kernel.scrollIntoView();
}

search.addEventListener("input", filter);
onlyFaults.addEventListener("change", filter);
for (const kernel of kernels) kernel.addEventListener("toggle", () => fillInSource(kernel));
for (const link of document.querySelectorAll("a")) {
  link.addEventListener("click", () => reveal(link.getAttribute("href")));
}
addEventListener("hashchange", () => reveal(location.hash));
filter();
reveal(location.hash);
