import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["**/node_modules/", ".*/", "**/*.min.js", "build/", "tests/stored/"] },
  js.configs.recommended,
  { rules: { eqeqeq: "error", "no-var": "error", "prefer-const": "error" } },
  { files: ["**/*.cjs", "**/*.mjs"], languageOptions: { globals: globals.node } },
  { files: ["**/*.js"], languageOptions: { globals: globals.browser } },
];
