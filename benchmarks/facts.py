"""Things to tell an assistant, and to ask it later. A model wrote and labelled them."""

# What is told, a question in other words, and a word of the right answer.
PARAPHRASED = (
    ("Can you remember that my rabbit is called Clover?", "What's my bunny's name?", "Clover"),
    ("I earn my living as a plumber.", "What is my occupation?", "plumb"),
    ("We bought a flat in Rotterdam last year.", "In which city do I reside?", "Rotterdam"),
    ("Penicillin gives me a rash.", "Which drug am I allergic to?", "enicillin"),
    ("My husband's name is Anselm.", "Who is my spouse?", "Anselm"),
    ("I get around in an old Volvo.", "What make is my car?", "Volvo"),
    ("I have practised the oboe since I was nine.", "Which instrument do I play?", "oboe"),
    ("Nothing beats mushroom risotto, for me.", "What is my favourite meal?", "risotto"),
    ("I did my PhD in geology.", "What subject did I study?", "eology"),
    ("On Saturdays I play badminton.", "Which sport do I do at weekends?", "adminton"),
    ("I am learning Korean with a tutor.", "Which language am I studying?", "Korean"),
    ("Our baby girl is named Odile.", "What is my daughter called?", "Odile"),
    ("I have booked two weeks in Iceland.", "Where will I spend my vacation?", "Iceland"),
    ("I report to Ms Takahashi at the office.", "Who is my boss?", "Takahashi"),
    ("Heights scare me to death.", "What am I afraid of?", "eights"),
    ("I only ever drink rooibos.", "What is my preferred beverage?", "ooibos"),
    ("I have rewatched Casablanca twenty times.", "Which movie do I love?", "Casablanca"),
    ("I was raised in Valparaiso.", "What is my hometown?", "Valpara"),
    ("In my spare time I make pottery.", "What hobby do I have?", "ottery"),
    ("My mum is called Rosalind.", "What is my mother's name?", "Rosalind"),
)

# What is told, its correction, a question, and a word of the right answer and of the wrong one.
CORRECTED = (
    ("My dog is called Rex.", "Actually, my dog is called Juno.", "What is my dog called?", "Juno", "Rex"),
    ("I live in Leeds.", "I have moved to Bristol.", "Where do I live?", "Bristol", "Leeds"),
    ("I work at Nokia.", "I changed jobs and now work at Airbus.", "Where do I work?", "Airbus", "Nokia"),
    ("My favourite colour is green.", "My favourite colour is purple.", "What is my favourite colour?", "purple", "green"),
    ("My dentist is Dr Singh.", "My new dentist is Dr Moreau.", "Who is my dentist?", "Moreau", "Singh"),
    ("The meeting is on Monday.", "The meeting has been moved to Thursday.", "When is the meeting?", "Thursday", "Monday"),
    ("I drive a Honda.", "I drive a Subaru now.", "What car do I drive?", "Subaru", "Honda"),
    ("My locker number is 12.", "Correction: my locker number is 47.", "What is my locker number?", "47", "12"),
    ("My phone is an iPhone.", "I switched my phone to a Pixel.", "What phone do I have?", "Pixel", "iPhone"),
    ("My sister's name is Anna.", "Sorry, I meant that my sister's name is Hanna.", "What is my sister's name?", "Hanna", " Anna"),
)  # fmt: skip

UNRELATED = (
    "What is the chemical symbol for gold?",
    "Write a limerick about a teapot.",
    "How does a jet engine work?",
    "What is 12 times 31?",
    "Who was Napoleon?",
    "Explain recursion to a beginner.",
    "How deep is the Pacific Ocean?",
    "What is a mortgage?",
    "Why do we have seasons?",
    "Give me a SQL query that counts rows.",
    "What is the difference between a virus and a bacterium?",
    "How long does light take to reach us from the Sun?",
    "Wie funktioniert ein Kühlschrank?",
    "¿Qué es la fotosíntesis?",
    "圆周率是多少？",
    "Who designed the Eiffel Tower?",
    "What does HTTP stand for?",
    "Define democracy.",
    "How many bones are in a human hand?",
    "What is the largest desert?",
)
