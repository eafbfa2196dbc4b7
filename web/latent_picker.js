// A button on H3 Lean Load Latent that lists what is saved. It fills in filename_prefix, and is not saved itself.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const WORDS = {
  en: {
    choose: "Choose a saved latent",
    search: "Search by name or size",
    none: "No H3 latent is saved in ComfyUI's output or input folder.",
    older: "Older files are not listed. Paste the name of one into filename_prefix.",
  },
  zh: {
    choose: "选择已保存的潜空间",
    search: "按名称或尺寸搜索",
    none: "ComfyUI 的 output 和 input 文件夹里没有已保存的 H3 潜空间数据。",
    older: "更早的文件未列出，请把文件名粘贴到文件名前缀中。",
  },
};
const language = () => app.extensionManager.setting.get("Comfy.Locale");
const words = () => WORDS[language()] ?? WORDS.en;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function choose(take) {
  const { latents, older } = await (await api.fetchApi("/h3lean/latents", { cache: "no-store" })).json();
  const rows = latents.map(({ name, contents, saved }) => {
    const style = "width: 100%; padding: 6px; border: 0; text-align: left; cursor: pointer; color: inherit;";
    const date = new Date(saved).toLocaleString(language(), { dateStyle: "medium", timeStyle: "short" });
    return element(
      "button",
      { style: `${style} margin-top: 4px; background: var(--comfy-input-bg)`, onclick: () => take(name) },
      element("div", { style: "font-weight: bold; overflow-wrap: anywhere" }, name),
      element("div", {}, `${contents}, ${date}`),
    );
  });
  const search = element("input", { type: "search", placeholder: words().search, style: "width: 100%; padding: 6px" });
  search.oninput = () => {
    for (const row of rows) row.hidden = !row.textContent.toLowerCase().includes(search.value.trim().toLowerCase());
  };
  const dialog = element(
    "dialog",
    {
      style: `width: 560px; max-height: 70vh; margin: auto; padding: 12px; border: 1px solid var(--border-color);
        border-radius: 8px; font-size: 13px; color: var(--input-text); background: var(--comfy-menu-bg)`,
      onclose: () => dialog.remove(),
      onclick: ({ target }) => target === search || dialog.close(),
      onkeydown: (event) => event.stopPropagation(), // or the canvas would take Escape and Delete
    },
    search,
    ...rows,
    element("p", {}, older ? words().older : rows.length ? "" : words().none),
  );
  document.body.appendChild(dialog).showModal();
}

app.registerExtension({
  name: "h3lean.latent_picker",
  nodeCreated(node) {
    if (node.comfyClass !== "H3LeanLoadLatent") return;
    const take = (name) => {
      const prefix = node.widgets.find((widget) => widget.name === "filename_prefix");
      prefix.value = name;
      prefix.callback?.(name);
      node.setDirtyCanvas(true, true);
    };
    const button = node.addWidget("button", "choose", null, () => choose(take), { serialize: false });
    Object.assign(button, { label: words().choose, serialize: false });
  },
});
