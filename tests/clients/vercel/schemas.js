// Prints the JSON schemas that zod writes for some of its types.

import { z } from "zod";

const types = {
  record: z.record(z.enum(["a", "b"]), z.boolean()),
  "record by pattern": z.record(z.string().regex(/^k[0-9]$/), z.boolean()),
  startsWith: z.string().startsWith("a.b"),
  email: z.email().max(12),
  uuid: z.uuid(),
  int: z.int(),
};
const schemas = Object.entries(types).map(([name, type]) => [name, z.toJSONSchema(z.object({ x: type }))]);
console.log(JSON.stringify(Object.fromEntries(schemas)));
