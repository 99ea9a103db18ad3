// A tool loop and a structured answer through the Vercel AI SDK, at its default settings. It prints what came of them.
// The argument is the server's URL.

import { createOpenAI } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, tool } from "ai";
import { z } from "zod";

const model = createOpenAI({ baseURL: `${process.argv[2]}/v1`, apiKey: "none" })("smol");
const city = z.object({ city: z.enum(["Paris", "Rome"]) });

const asked = [];
const temperature = tool({
  description: "Get the current temperature in a city.",
  inputSchema: city,
  execute: async (input) => {
    asked.push(input.city);
    return "It is 23 degrees.";
  },
});
const question = { role: "user", content: "What is the temperature in Paris now?" };
const loop = await generateText({
  model,
  messages: [question],
  tools: { temperature },
  stopWhen: stepCountIs(2),
  prepareStep: ({ stepNumber }) => ({ toolChoice: stepNumber === 0 ? { type: "tool", toolName: "temperature" } : "none" }),
});

const structured = await generateText({
  model,
  messages: [question, ...loop.response.messages, { role: "user", content: "Which city was that?" }],
  output: Output.object({ schema: city }),
});

console.log(
  JSON.stringify({
    asked,
    answer: loop.text,
    structured: structured.output,
    sent: structured.request.body.input.map((item) => item.type ?? item.role),
  }),
);
