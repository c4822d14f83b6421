// Names are user input, so they enter the page only as text nodes and attribute values.
const data = JSON.parse(document.getElementById("data").textContent);
const classFilter = document.getElementById("filter");
const queryAll = (selector, parent = document) => [...parent.querySelectorAll(selector)];

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const createHtml = (tag, attributes, ...children) =>
  populateElement(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function setPressedButton(buttons, pressedButton) {
  for (const button of buttons) button.setAttribute("aria-pressed", button === pressedButton);
}

/** Captions describe the top box (rank 0), so the others are drawn thinner. */
function renderBox([x, y, right, bottom], cssClass, rank) {
  const createRect = (name) => createSvg("rect", { class: name, x, y, width: right - x, height: bottom - y });
  const isThin = rank > 0 || cssClass === "ground-truth";
  return createSvg("g", { class: isThin ? "thin" : "" }, createRect("shadow"), createRect(cssClass));
}

/** Renders a card's image with an optional overlay, and with the boxes of each CSS class. */
function renderView(card, caption, boxesByClass = {}, overlay = null) {
  const { name, size: [width, height], url } = data.images[card.imageIndex];
  const layers = [url && { href: url }, overlay].filter(Boolean).map(
    (layer) => createSvg("image", { ...layer, width, height, preserveAspectRatio: "none" }));
  const boxElements = Object.entries(boxesByClass).flatMap(
    ([cssClass, boxes]) => boxes.map((box, rank) => renderBox(box, cssClass, rank)));
  const attributes = { class: "view", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": name };
  return createHtml("figure", {}, createSvg("svg", attributes, ...layers, ...boxElements),
    createHtml("figcaption", {}, url ? caption : `${caption} (the image could not be read)`));
}

function renderCard(card, content, ...controls) {
  const className = data.classes[card.label], { name } = data.images[card.imageIndex];
  const header = createHtml("header", {}, createHtml("h3", { title: className }, className),
    createHtml("span", { class: "name", title: name }, name), ...controls);
  return createHtml("article", { class: "card" }, header, content);
}

const formatScores = (boxes) =>
  boxes.length > 1 ? `${boxes.length} boxes, top score ${boxes[0][4].toFixed(2)}`
    : boxes.length ? `Score ${boxes[0][4].toFixed(2)}` : "No box";

function renderTrainingCard(card) {
  const result = card.errorType
    ? `${data.errorTypes[card.errorType][0]}, IoU ${card.iou.toFixed(2)}` : formatScores(card.boxes);
  const finalView = renderView(card, `Final · ${result}`, { "ground-truth": card.groundTruth, final: card.boxes });
  const views = createHtml("div", { class: "views" }, finalView);
  if (!card.rounds.length) return renderCard(card, views);

  const buttons = card.rounds.map((_, index) =>
    createHtml("button", { "aria-label": `Round ${index + 1}` }, index ? `${index + 1}` : "Round 1"));
  function showRound(index) {
    const { saliency, mask, detector, segmenter, selected, agreement } = card.rounds[index];
    const caption = `${selected.length ? "Selected" : "Not selected"} · agreement IoU ${agreement.toFixed(2)}`;
    setPressedButton(buttons, buttons[index]);
    views.replaceChildren(
      renderView(card, "Saliency and the detector's box", { detector }, { href: saliency }),
      renderView(card, "Mask and the segmenter's box", { segmenter }, { href: mask, class: "mask" }),
      renderView(card, caption, selected.length ? { selected } : { detector, segmenter }),
      finalView);
  }
  buttons.forEach((button, index) => button.addEventListener("click", () => showRound(index)));
  showRound(buttons.length - 1);
  return renderCard(card, views, createHtml("div", { class: "switch" }, ...buttons));
}

function renderEvaluationCard(card) {
  const cssClass = card.group === "false_negative" ? "below-threshold" : "final";
  const boxesByClass = { "ground-truth": card.groundTruth, [cssClass]: card.boxes };
  return renderCard(card, renderView(card, formatScores(card.boxes), boxesByClass));
}

const renderSuspectCard = (card) => renderCard(card, renderView(card, `Confidence ${card.confidence.toFixed(2)}`));

/** Synchronizes a section's cards with its group buttons and with the class filter. */
function initializeGallery(sectionId, renderItem, pageSize) {
  const section = document.getElementById(sectionId);
  if (!section) return;
  const [container, emptyMessage, moreButton] =
    [".cards", ".empty", ".more"].map((selector) => section.querySelector(selector));
  const buttons = queryAll(".groups button", section);
  let pendingCards = [], activeButton = buttons[0];
  const filterCards = (button) => data[sectionId].filter((card) =>
    (classFilter.value === "" || card.label === Number(classFilter.value))
    && (!button || card.group === button.dataset.group));

  function appendPage() {
    container.append(...pendingCards.splice(0, pageSize).map(renderItem));
    moreButton.hidden = !pendingCards.length;
  }
  function showGroup(button) {
    activeButton = button;
    setPressedButton(buttons, button);
    pendingCards = filterCards(button);
    emptyMessage.hidden = pendingCards.length > 0;
    container.replaceChildren();
    appendPage();
  }
  const showNonEmptyGroup = () =>
    showGroup([activeButton, ...buttons].find((button) => filterCards(button).length) ?? activeButton);
  for (const button of buttons) button.addEventListener("click", () => showGroup(button));
  moreButton.addEventListener("click", appendPage);
  classFilter.addEventListener("change", showNonEmptyGroup);
  showNonEmptyGroup();
}

function highlightClass(label) {
  for (const element of queryAll("[data-label]")) {
    element.classList.toggle("highlighted", element.dataset.label === label);
  }
}

function initializeClassTable() {
  const body = document.querySelector("#classes tbody"), headings = queryAll("#classes thead th");
  for (const row of body.rows) {
    row.addEventListener("mouseenter", () => highlightClass(row.dataset.label));
    row.querySelector("button").addEventListener("click", () => {
      classFilter.value = classFilter.value === row.dataset.label ? "" : row.dataset.label;
      classFilter.dispatchEvent(new Event("change"));
    });
  }
  body.addEventListener("mouseleave", () => highlightClass(classFilter.value));
  classFilter.addEventListener("change", () => highlightClass(classFilter.value));
  headings.forEach((heading, columnIndex) => heading.addEventListener("click", () => {
    const isAscending = heading.ariaSort ? heading.ariaSort === "descending" : columnIndex === 0;
    const getValue = (row) => Number(row.cells[columnIndex].dataset.value);
    for (const other of headings) other.ariaSort = null;
    heading.ariaSort = isAscending ? "ascending" : "descending";
    body.append(...[...body.rows].sort((a, b) => (getValue(a) - getValue(b) || 0) * (isAscending ? 1 : -1)));
  }));
}

initializeClassTable();
initializeGallery("training", renderTrainingCard, document.querySelector(".with-rounds") ? 4 : 8);
initializeGallery("evaluation", renderEvaluationCard, 8);
initializeGallery("suspects", renderSuspectCard, 12);
