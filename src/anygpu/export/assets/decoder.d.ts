export interface Message {
  role: string;
  content: string | readonly { type: "text"; text: string }[] | null;
  [more: string]: unknown;
}

/** What is left out has the model's own default. */
export interface GenerateOptions {
  maxTokens?: number;
  /** 0 picks the likeliest token. */
  temperature?: number;
  topK?: number;
  topP?: number;
  repetitionPenalty?: number;
  /** Makes the sampling repeatable on one device. */
  seed?: number;
  /** The answer ends before the first of these. */
  stop?: string | readonly string[];
  /** Goes on past the model's end tokens. */
  ignoreEnd?: boolean;
  /** For the chat template, such as `{ enable_thinking: false }`. */
  variables?: Record<string, unknown>;
  /** The inputs that hold for the whole sequence, such as an encoder's output. */
  feeds?: Feeds;
  /** The generator then throws its reason. */
  signal?: AbortSignal;
}

/** What a generator returns. `tokens` counts an end token too. */
export interface Generation {
  promptTokens: number;
  /** Of the prompt's tokens, those that were in the cache. */
  reusedTokens: number;
  tokens: number;
  reason: "end" | "stop" | "maxTokens";
}

export interface LanguageModel extends Loaded {
  /** The most tokens that a prompt and its answer may have together. */
  readonly context: number;
  readonly vocabulary: number;
  /** Whether the export has a tokenizer. Without one, it takes and gives only ids. */
  readonly hasText: boolean;
  readonly hasChatTemplate: boolean;
  /** Continues a text or answers messages, in pieces of text. Leaving the loop stops it. */
  generate(prompt: string | readonly Message[], options?: GenerateOptions): AsyncGenerator<string, Generation, void>;
  generate(prompt: ArrayLike<number | bigint>, options?: GenerateOptions): AsyncGenerator<number, Generation, void>;
  encode(text: string | readonly Message[], variables?: Record<string, unknown>): Promise<number[]>;
  decode(tokens: ArrayLike<number | bigint>): Promise<string>;
}
