// Star7's early releases saved seven values, without qkv_chunk_tokens, and the frontend fills widgets by position.
import { app } from "../../scripts/app.js";

const LAST = ["disable_dynamic_prefetch", "reuse_mlp_weights", "attention_backend"];

app.registerExtension({
  name: "h3lean.star7",
  beforeRegisterNodeDef(kind, { category, input }) {
    if (category !== "h3lean/replaced packs" || !input.optional?.attention_backend) return;
    const configured = kind.prototype.onConfigure;
    kind.prototype.onConfigure = function (saved) {
      configured?.apply(this, arguments);
      if (saved.widgets_values?.length !== 7) return;
      const widget = (name) => this.widgets.find((each) => each.name === name);
      widget("qkv_chunk_tokens").value = "";
      LAST.forEach((name, place) => (widget(name).value = saved.widgets_values[4 + place]));
    };
  },
});
