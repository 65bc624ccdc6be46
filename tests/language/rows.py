def chat(*turns, first="user"):
    roles = [first, *["assistant", "user"] * len(turns)]
    return [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]


def chats(count):
    return [{"messages": chat(f"q{n}" + "?" * (n % 9), "a pub")} for n in range(count)]
