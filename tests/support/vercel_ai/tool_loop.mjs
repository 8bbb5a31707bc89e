// Two turns, each with a tool call, with the SDK's defaults. The provider reads OPENAI_BASE_URL and OPENAI_API_KEY.
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const weather = tool({ inputSchema: z.object({ city: z.string() }), execute: ({ city }) => `Rain in ${city}` });
const settings = { model: openai("chat"), system: "Be brief.", tools: { weather }, stopWhen: stepCountIs(3) };

for (const run of [generateText, streamText]) {
  const messages = [];
  for (const question of ["Oslo?", "Rome?"]) {
    messages.push({ role: "user", content: question });
    const result = await run({ ...settings, messages });
    console.log(await result.text);
    messages.push(...(await result.response).messages);
  }
}
