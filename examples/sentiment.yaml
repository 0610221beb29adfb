# DistilBERT, quantized for CPUs. With no labels, the gate is agreement with the float model.
#
#   kubectl apply -f examples/sentiment.yaml
#   kubectl wait --for=condition=Ready qm/sentiment --timeout=15m
apiVersion: quantfleet.dev/v1alpha1
kind: QuantizedModel
metadata:
  name: sentiment
spec:
  target: CPU
  model:
    uri: hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english
  calibration:
    data:
      uri: configmap://reviews/reviews.txt
  quantization:
    searchSeconds: 60 # Keeps the demo short. A longer search may find a faster recipe.
---
# Unlabelled sentences, written for this example by a language model. Use your own traffic instead.
apiVersion: v1
kind: ConfigMap
metadata:
  name: reviews
data:
  reviews.txt: |
    A warm, funny film that earns every one of its tears.
    The plot wanders for two hours and never arrives anywhere.
    I would happily sit through it again tomorrow.
    The dialogue sounds as if it had been translated twice.
    She gives the finest performance of her career.
    Even the explosions seem bored.
    It starts slowly, but the last act is worth the wait.
    A handsome production wasted on a feeble script.
    The children loved it, and so did their grandparents.
    I checked my watch four times before the interval.
    Sharp, quick and unexpectedly tender.
    The twist is visible from the opening credits.
    Every frame could hang in a gallery.
    Nobody on screen behaves like a human being.
    A small story, told with great care.
    The sequel repeats the first film, only louder.
    The score lifts even the quietest scenes.
    It mistakes gloom for depth.
    I left the cinema grinning like a fool.
    Three writers are credited, and none seems to have met the others.
    The soup alone justifies the trip across town.
    Our main courses arrived cold and an hour apart.
    The waiter remembered our names and our allergies.
    Everything tasted of the same tired frying oil.
    Fresh bread, good butter and a view of the harbour.
    The portions shrank while the prices doubled.
    This is the best bowl of noodles I have had in years.
    The steak was grey, tough and oddly sweet.
    A cosy room with a short, confident menu.
    We had to ask three times for a glass of water.
    The desserts are playful without being silly.
    The music was so loud that we gave up talking.
    They cook vegetables as if vegetables mattered.
    My salad came with a side of grit.
    It does not look like much, but the dumplings are superb.
    The tasting menu is nine courses of disappointment.
    Generous, unfussy cooking at a fair price.
    The coffee was burnt and the milk was sour.
    We booked our next visit before paying the bill.
    The manager shrugged when we pointed out the mistake.
    The battery easily lasts me two full days.
    It stopped charging after a week.
    Setting it up took less than five minutes.
    The manual is useless and the app is worse.
    Solid, quiet and beautifully finished.
    The hinge cracked the first time I opened it.
    The screen stays readable in bright sunlight.
    It drops the connection whenever I leave the room.
    For the money, the sound is remarkable.
    The fan whines like a dentist's drill.
    I have dropped it twice and it has not a scratch.
    Each update removes something that I relied on.
    The keyboard is a pleasure to type on.
    It gets too hot to hold after ten minutes.
    Support answered within the hour and solved my problem.
    I spent an afternoon on hold and was then cut off.
    The camera copes wonderfully with dim rooms.
    Photos come out smeared and faintly green.
    Light enough to forget that it is in my bag.
    The buttons stick, and the paint is already peeling.
    The room was spotless and the bed was heavenly.
    There was mould in the shower and hair on the pillow.
    Staff went out of their way to make us welcome.
    The promised sea view was a view of the bins.
    Breakfast on the terrace was the highlight of our week.
    The walls are so thin that I heard the neighbour yawn.
    A peaceful spot, only a short walk from the old town.
    They lost our booking and blamed us for it.
    The pool was warm, clean and never crowded.
    The air conditioning rattled all night and cooled nothing.
    We were upgraded without even asking.
    Hidden fees added a third to the bill.
    An old building, lovingly restored.
    The carpet smelled of damp dog.
    I have not slept so well in months.
    The lift was broken for our entire stay.
    Check-in was quick and cheerful, even at midnight.
    It looks nothing like the photographs.
    Ideal for families, with plenty of space to play.
    We left two nights early and did not ask for a refund.
    I read it in one sitting and wished it were longer.
    Four hundred pages, and perhaps ten of them matter.
    Her sentences are clear as spring water.
    The characters are cardboard and the ending is a cheat.
    A difficult subject, explained with patience and wit.
    The author never uses one word where twelve will do.
    The final chapter moved me more than I can say.
    I gave up halfway and have not wondered since.
    Carefully researched and a joy to read.
    It is riddled with errors that any editor should have caught.
    The mystery plays fair and still surprises.
    The narrator whines from the first page to the last.
    A debut of rare confidence.
    This is a magazine article stretched into a book.
    The recipes work, which is more than most cookbooks can claim.
    The translation is stiff and often baffling.
    I have already bought copies for three friends.
    Its advice is either obvious or wrong.
    The illustrations are full of delightful details.
    A promising idea, buried under dreary exposition.
    The band has never sounded so alive.
    Twelve tracks, all of them the same track.
    Her voice fills the hall without any strain.
    The mix is muddy and the vocals are lost in it.
    An album that grows richer with each listen.
    The lyrics would embarrass a greetings card.
    The encore brought the whole crowd to its feet.
    They came on late and played for forty listless minutes.
    Bold arrangements give these old songs new life.
    The orchestra sounded tired and under-rehearsed.
    The controls feel precise from the first jump.
    It crashed and took twenty hours of progress with it.
    Each puzzle teaches you something clever.
    The map is huge and utterly empty.
    A generous game that respects your time.
    Everything fun is locked behind another payment.
    Playing it with friends is pure joy.
    The enemies get stuck in doorways and wait to be shot.
    The art style is charming and the music is even better.
    Loading screens take longer than the levels.
    The parcel came a day early, carefully wrapped.
    The box was crushed and half the screws were missing.
    These boots were comfortable straight away.
    The seams split after a single wash.
    The jacket kept me dry through a week of storms.
    The colour is nowhere near what was advertised.
    A sharp, well balanced knife that makes cooking easier.
    The handle came off in my hand.
    After five years of daily use it still works perfectly.
    It leaks, and the replacement leaks too.
    The instructions were clear and every part fitted.
    The shelf sags under the weight of three paperbacks.
    My back has stopped aching since I bought this chair.
    The mattress developed a crater within a month.
    It picks up pet hair better than anything else I have tried.
    The vacuum mostly moves the dust around.
    The tent went up in minutes and stood firm in the wind.
    The zip jammed on the first night.
    Excellent value, and it looks good on the counter.
    Cheap plastic at a luxury price.
    The crew were calm, kind and efficient.
    Our flight was cancelled and nobody would tell us why.
    The train was clean, quiet and exactly on time.
    My suitcase arrived three days late and one wheel short.
    Our guide made the ruins come alive.
    The tour was mostly a series of gift shops.
    The museum is thoughtfully laid out and never dull.
    We queued for two hours to see very little.
    A gorgeous trail, well marked all the way.
    The beach was filthy and the water was worse.
    The mechanic explained everything and charged less than the quote.
    The car came back with a new rattle and the old fault.
    The dentist put my nervous son completely at ease.
    The receptionist was rude before I had said a word.
    They finished the kitchen early and left it immaculate.
    The plumber missed two appointments and flooded the hall on the third.
    The teacher's enthusiasm is contagious.
    The course is a set of outdated slides read aloud.
    Cancelling was as easy as signing up, which I appreciate.
    They kept billing me for months after I had left.
    Not a single scene is wasted.
    Not one joke lands.
    I expected little and was thoroughly won over.
    I wanted to love it, but it makes that impossible.
    It is never less than gripping.
    It is neither scary nor funny, though it tries to be both.
    Despite a thin plot, the cast makes it sing.
    Despite a fine cast, it never comes to life.
    You could hardly ask for a better introduction.
    You could hardly design a more annoying remote control.
    Far from perfect, yet impossible to dislike.
    Polished, expensive and entirely forgettable.
    There is nothing here that I would change.
    There is nothing here that you have not seen done better.
    I cannot recommend it highly enough.
    I cannot think of anyone who would enjoy this.
    It has no right to be this entertaining.
    It has no idea what it wants to be.
    The flaws are real, but so is the magic.
    The good moments only show what a waste the rest is.
    Simply wonderful.
    Dreadful.
    A triumph.
    What a mess.
    Worth every penny.
    Save your money.
    Pure delight.
    Tedious beyond belief.
    Five stars, without hesitation.
    Never again.
    Better than the original.
    Broken on arrival.
    Fast and friendly.
    Slow and sloppy.
    An instant favourite.
    A total letdown.
    Beautifully done.
    Painfully unfunny.
    Exactly what I needed.
    Avoid this place.
    The film runs a little under two hours and is set mostly on a ferry.
    The menu changes on Mondays.
    It comes in grey, blue and a sort of beige.
    Some chapters work and some do not.
    The hotel is about what you would expect for the price.
    It does the job, more or less.
    The first half is a comedy and the second half is a trial.
    Good screen, poor speakers, average battery.
    I am still not sure what I think of the ending.
    Fans will like it, and everyone else will shrug.
    The director trusts her audience, and the result is a thriller that feels both intelligent and properly frightening.
    By the time the third villain explains his plan, the story has collapsed under the weight of its own nonsense.
    What begins as a modest family drama opens out into something wise, generous and quietly devastating.
    The film spends so long setting up future instalments that it forgets to give us any reason to watch this one.
    We turned up soaked and without a reservation, and they found us a table by the fire and brought hot cider.
    After a forty minute wait we were told that the kitchen had run out of nearly everything we had ordered.
    I have tested a dozen pairs of headphones this year, and these are the only ones that I kept wearing afterwards.
    The printer refuses to print in black when it is low on yellow, and it is somehow always low on yellow.
    From the handwritten note in the room to the picnic packed for our journey home, every detail showed real care.
    We reported the broken heater on Friday, again on Saturday, and spent Sunday night sleeping in our coats.
    He turns a history of drainage, of all things, into one of the most absorbing books of the year.
    The memoir settles old scores at such length that you end up siding with everyone the author dislikes.
    The quartet played with such unity and fire that the audience seemed to forget to breathe.
    The festival sold twice as many tickets as the field could hold, and then the toilets failed.
    Forty hours in, I am still finding new paths, new jokes and new reasons to stay up too late.
    The tutorial lasts three hours, explains nothing useful and cannot be skipped.
    When a part wore out after six years, they sent a new one free of charge, with a friendly note.
    The warranty turns out to cover everything except the things that actually break.
    The new edition fixes the old mistakes and adds exercises that really deepen your understanding.
    The redesign hides every useful feature behind a menu and fills the space with advertisements.
    The two leads have an easy, sparkling chemistry.
    The romance has all the heat of a tax return.
    A documentary that is both fair and furious.
    The camera shakes so much that I felt ill.
    The animation is lush and endlessly inventive.
    The monster looks like a wet sofa.
    It treats its young heroes with real respect.
    The jokes are cruel and the pacing is slack.
    A ghost story with a beating heart.
    The remake drains all the charm from a classic.
    The stunts are breathtaking, and you can follow every one.
    Important scenes seem to have been cut at random.
    The series gets stronger with every episode.
    The finale betrays everything that came before it.
    A clever script keeps you guessing until the end.
    It lectures when it should be telling a story.
    The supporting cast is uniformly excellent.
    His accent wanders across three continents.
    The staging is simple and very powerful.
    The play is long, shrill and pleased with itself.
    The crust is crisp, light and perfectly charred.
    The pizza was soggy in the middle and burnt at the edge.
    The curry has real depth and a lovely slow heat.
    The fish was clearly not fresh.
    Their pastries are flaky little miracles.
    The cake was dry enough to sand a door.
    The wine list is short, interesting and affordable.
    The cocktails are mostly ice and syrup.
    Vegetarians are treated as honoured guests here.
    The only meatless dish was a plate of limp lettuce.
    Lunch was quick, tasty and cheap.
    The tables were sticky and the floor was worse.
    The chef came out to chat and clearly loves his work.
    Two of us were ill the next morning.
    A neighbourhood gem that deserves its queue.
    It trades on a reputation that it lost years ago.
    The ice cream tastes of actual strawberries.
    The delivery was late, lukewarm and not what we ordered.
    Service is attentive without hovering.
    We felt rushed from the moment we sat down.
    The app is fast, tidy and easy to understand.
    It logs me out every time I switch windows.
    Syncing just works, across all my devices.
    The latest version deleted my notes.
    The search finds what I want on the first try.
    Notifications arrive hours late or not at all.
    The documentation is thorough and full of good examples.
    The error messages tell you nothing.
    It has saved our team hours every week.
    A simple export takes eleven clicks and usually fails.
    The watch tracks my runs accurately and looks smart too.
    The strap gave me a rash.
    The router reaches every corner of the house.
    The signal dies if someone closes a door.
    The picture is crisp and the colours look natural.
    The television takes a full minute to change channel.
    This little speaker has a surprisingly rich bass.
    The microphone makes me sound as if I were underwater.
    The laptop wakes instantly and runs cool.
    The trackpad has a mind of its own.
    The cabin was snug, warm and wonderfully quiet.
    The hostel was noisy, dirty and unsafe.
    Our host left fresh eggs and excellent advice.
    The owner ignored our messages until we had gone home.
    The gardens are glorious in early summer.
    Half of the exhibits were closed, at full ticket price.
    The ferry crossing was smooth and the cabins were comfortable.
    The seats are cramped and the food is inedible.
    The campsite has hot showers and friendly wardens.
    The rental car was dented, smelly and low on fuel.
    The spa left me feeling ten years younger.
    The massage was rushed and rather painful.
    A lovely town that rewards slow wandering.
    The resort is a building site with a bar.
    The zoo's animals look healthy and well cared for.
    Most of the rides were shut and the rest were dull.
    The audio guide is lively and just the right length.
    The signs are confusing and the staff are no help.
    Sunrise from the summit was unforgettable.
    The cruise felt like a week in a shopping centre.
    The poems are brief, exact and luminous.
    The prose is so purple that it stains.
    A biography that is affectionate but never blind.
    The argument rests on anecdotes and wishful thinking.
    The world she builds feels lived in and real.
    Every woman in the novel exists to admire the hero.
    My daughter asks for this story every night.
    The rhymes are clumsy and the moral is smug.
    These essays made me laugh aloud on the bus.
    The detective solves the case by pure coincidence.
    The narrator of the audiobook is marvellous.
    The pages began to fall out on the first reading.
    A satisfying close to a splendid trilogy.
    The middle volume is all padding.
    It changed the way I think about cities.
    The charts are misleading and the sources are missing.
    A brisk and lucid guide for beginners.
    The textbook skips exactly the steps that are hard.
    Each story ends at just the right moment.
    The satire is toothless and ten years late.
    The pan heats evenly and cleans up in seconds.
    The coating flaked into our food.
    The kettle is quick and pleasingly quiet.
    The toaster burns one side and ignores the other.
    These towels are thick, soft and quick to dry.
    The sheets feel like sandpaper.
    The bicycle rides smoothly and climbs like a goat.
    The brakes squeal and barely slow you down.
    The backpack has a pocket exactly where you want one.
    One strap tore off on the way to the airport.
    The seeds all sprouted and the tomatoes were delicious.
    The hose burst the second time I used it.
    The drill has plenty of power and a comfortable grip.
    The paint needed five coats and still looks patchy.
    The lamp gives a lovely, gentle light.
    The candle smells of burnt rubber.
    Our puppy adores this toy and has failed to destroy it.
    The cat sniffed it once and walked away, and I understand why.
    The pram folds with one hand, which is a blessing.
    The puzzle came with two pieces missing.
    The bank sorted out the problem in a single call.
    My claim was rejected for a reason that nobody could explain.
    The movers were careful, quick and good-humoured.
    They scratched the piano and denied it.
    Best haircut I have ever had.
    I asked for a trim and left looking like a hedge.
    The gym is clean and the trainers really listen.
    Half of the machines have been out of order since spring.
    The vet was gentle and honest with us.
    The pharmacy got my prescription wrong twice.
    The library staff are endlessly helpful.
    The engineer never came, and nobody rang to say so.
    The florist made something far lovelier than I had imagined.
    The roses were wilting when they arrived.
    Our photographer caught all the moments that mattered.
    The venue double-booked our wedding day.
    The workshop was practical, friendly and well paced.
    The conference was one long sales pitch.
    The refund reached my account the same afternoon.
    Returning it cost more than buying it.
    The songs are catchy and the dancing is electric.
    The singer was flat for most of the evening.
    A podcast that leaves you smarter and happier.
    The hosts talk over each other and say nothing.
    The comedian had us helpless with laughter.
    His new routine is bitter, lazy and stale.
    The remaster reveals details that I had never heard.
    The record arrived warped and skips on every track.
    The choir sounded glorious in the old church.
    From our seats we could see only a pillar.
    The rules take minutes to learn and the strategy runs deep.
    The board game drags on long after the winner is obvious.
    The boss fights are tough but always fair.
    The servers have been down more often than up.
    The story gives your choices real weight.
    The quests are chores with a coat of paint.
    It runs beautifully, even on my old computer.
    The port is ugly, slow and full of bugs.
    The expansion adds just what the game was missing.
    They released it unfinished and charged full price.
    I was sceptical about the hype, but it is deserved.
    I loved their earlier work, which makes this all the sadder.
    It costs more than its rivals and is easily worth it.
    It was cheap, and I still feel robbed.
    A few rough edges cannot spoil such a good time.
    A pretty box cannot hide such shoddy work.
    The second visit was even better than the first.
    The quality has fallen sharply since the owners changed.
    It solved a problem that had bothered me for years.
    It creates more work than it saves.
    My only complaint is that it had to end.
    The best thing about it is that it ends.
    Even my fussiest friend was impressed.
    Even the free sample felt overpriced.
    I keep finding excuses to use it.
    It has sat in a drawer since the day it came.
    This is how it should be done.
    Somebody should have stopped this.
    An honest, humane and hopeful piece of work.
    A cynical, joyless exercise in selling toys.
    The ending is bittersweet and exactly right.
    The opening is confusing and it only gets murkier.
    The costumes are sumptuous and the wit is dry.
    The battle scenes are dark, noisy and endless.
    A road movie with a wonderful sense of place.
    A heist film with no tension and less style.
    The young lead is a real discovery.
    A great actor sleepwalks through a thankless part.
    It finds poetry in the most ordinary lives.
    It drowns a true story in cheap sentiment.
    The broth is clear, deep and comforting.
    The rice was hard and the chicken was rubbery.
    The market stalls are piled with beautiful produce.
    The buffet looked as if it had been there since Tuesday.
    The tea room is a charming place to lose an afternoon.
    A service charge was added for service that we never got.
    The barista takes real pride in every cup.
    The sandwich was mostly bread and regret.
    They handled our party of twenty with ease.
    Our anniversary dinner was ruined by careless staff.
    The tablet is perfect for reading in bed.
    The stylus lags so badly that drawing is hopeless.
    The thermostat paid for itself in one winter.
    The doorbell alerts me to every leaf and misses every visitor.
    The lens is sharp from corner to corner.
    The autofocus hunts and then gives up.
    The dishwasher is so quiet that I check whether it is on.
    The washing machine walks across the floor and leaves the clothes soaked.
    The car is roomy, frugal and fun to drive.
    The gearbox failed a month after the warranty ran out.
    The apartment was bright, airy and well equipped.
    We found cockroaches in the kitchen on the first night.
    The instructor was patient and made us feel safe.
    The boat was overcrowded and the captain was surly.
    The night market is a feast for the senses.
    The famous viewpoint is a car park with a fence.
    The new terminal is calm and easy to get around.
    The bus was late, packed and freezing.
    I would go back in a heartbeat.
    I would not stay there again if they paid me.
