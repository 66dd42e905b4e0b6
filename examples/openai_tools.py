"""An agent's turn with OpenAI's package: `python openai_tools.py [URL]`.

A call is required, so even a tiny model makes a valid one. A larger model can choose for itself.
"""

import sys

from openai import OpenAI, pydantic_function_tool
from pydantic import BaseModel

TEMPERATURES = {"Oslo": 4, "Paris": 17, "Cairo": 31}


class Thermometer(BaseModel):
    """Tells the temperature in a city."""

    city: str


class Report(BaseModel):
    city: str
    degrees: int


url = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:30000"
chat = OpenAI(base_url=f"{url}/v1", api_key="unused").chat.completions
messages = [{"role": "user", "content": "How warm is it in Paris?"}]
common = {"model": "default", "messages": messages, "temperature": 0, "max_tokens": 200}

tools = [pydantic_function_tool(Thermometer)]
message = chat.parse(**common, tools=tools, tool_choice="required").choices[0].message
messages.append(message)
for call in message.tool_calls:
    print(call.function.name, call.function.arguments)
    city = call.function.parsed_arguments.city
    result = f"It is {TEMPERATURES.get(city, 20)} degrees in {city}."
    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

print(chat.parse(**common, response_format=Report).choices[0].message.parsed)
