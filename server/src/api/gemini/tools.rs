//! Gemini's function declarations, and its way to say which may be called.

use serde::Deserialize;
use serde_json::Value;
use tallow::{Chat, ToolChoice};

use super::schema::to_json_schema;
use crate::api::failure::Failure;
use crate::api::tools::{describe_ignored, tool};

/// One item of `tools`. An item without function declarations, such as Google's search, is ignored.
#[derive(Deserialize)]
pub struct Declarations {
    #[serde(alias = "functionDeclarations")]
    function_declarations: Option<Vec<serde_json::Map<String, Value>>>,
    #[serde(flatten)]
    others: serde_json::Map<String, Value>,
}

impl Declarations {
    pub fn ignored(&self) -> impl Iterator<Item = String> {
        self.others.iter().filter(|(_, settings)| !settings.is_null()).map(|(kind, _)| describe_ignored(kind))
    }
}

#[derive(Default, Deserialize)]
pub struct ToolConfig {
    #[serde(alias = "functionCallingConfig")]
    function_calling_config: Option<Calling>,
}

#[derive(Default, Deserialize)]
struct Calling {
    mode: Option<String>,
    #[serde(alias = "allowedFunctionNames")]
    allowed_function_names: Option<Vec<String>>,
}

/// Adds the declared functions and the tool choice to `chat`.
pub fn add_tools(chat: &mut Chat, tools: Vec<Declarations>, config: ToolConfig) -> Result<(), Failure> {
    for mut declaration in tools.into_iter().flat_map(|item| item.function_declarations).flatten() {
        let plain =
            declaration.shift_remove("parametersJsonSchema").or(declaration.shift_remove("parameters_json_schema"));
        let schema = plain.or_else(|| declaration.get("parameters").map(to_json_schema));
        declaration.insert("parameters".into(), schema.unwrap_or_default());
        chat.tools.push(tool(declaration.into(), "parameters")?);
    }
    let Calling { mode, allowed_function_names: names } = config.function_calling_config.unwrap_or_default();
    chat.tool_choice = match mode.unwrap_or_default().to_uppercase().as_str() {
        "" | "AUTO" | "VALIDATED" | "MODE_UNSPECIFIED" => ToolChoice::Auto,
        "NONE" => ToolChoice::None,
        "ANY" => names.filter(|names| !names.is_empty()).map_or(ToolChoice::Required, ToolChoice::Named),
        other => {
            return Err(Failure::invalid(format!("\"{other:.40}\" is no mode of calling. Use AUTO, ANY or NONE.")));
        }
    };
    Ok(())
}
