"""Sentences that give any encoder's cosines a scale. They are no caller's, and never recalled."""

GENERAL_QUESTIONS = (
    "Which river flows through Budapest?",
    "How are glaciers formed?",
    "Who invented the telephone?",
    "What does this word mean?",
    "Why do leaves turn yellow?",
    "How much is half of ninety?",
)

# An episode is relevant by how much nearer it is to a text than the nearest of these.
BACKGROUND = (
    *GENERAL_QUESTIONS,
    "The committee approved the budget on Tuesday.",
    "Copper conducts heat better than iron does.",
    "The function raises an error if the file is missing.",
    "Boats leave the harbour at dawn.",
    "The railway reached the valley in 1848.",
    "Rent is due on the first day of the month.",
    "Bees pollinate most fruit trees.",
    "The second act opens in a ruined castle.",
    "Write a short story about a lighthouse.",
    "List the steps in order.",
    "Explain the rules of chess.",
    "Please rewrite this paragraph.",
    "Good evening.",
    "All right, thank you.",
    "Le musée est fermé le lundi.",
    "Wann beginnt die Vorstellung?",
    "明天会下雨。",
    "ما هي أكبر صحراء؟",
)

# Questions about the caller, each with a like sentence that tells the answer.
ASKING_AND_TELLING = (
    ("What is my uncle called?", "Did you know that my uncle is called Ferdinand?"),
    ("Where did I park?", "Can you note that I parked behind the station?"),
    ("Do you know when my flight leaves?", "Will you remember that my flight leaves at 9:40?"),
    ("Which team am I in?", "I am in the payments team."),
    ("Who is our landlord?", "Our landlord is Mrs Duarte."),
    ("How tall am I?", "Have I told you that I am 1.80 m tall?"),
    ("The make of my phone is", "The make of my phone is Nokia."),
    ("Can you remind me what I ordered?", "Can you keep in mind that I ordered the lamb?"),
)
